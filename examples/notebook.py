"""Training as in a notebook, a cell at each `# %%`: `python examples/notebook.py [MODEL [RUN_FOLDER]]`."""

# %% The rows are in memory.
import sys

from horizonlm import Callback, Sampler, Sampling, SFTTrainer, load_config

# Inside a notebook, `sys.argv` holds the arguments of its kernel.
arguments = [] if "ipykernel" in sys.modules else sys.argv[1:]
given = dict(zip(("initialization", "trainer.run_dir"), arguments, strict=False))
rows = [{"question": f"What is {a} plus {b}?", "answer": f"SUM {a + b}"} for a in range(12) for b in range(12)]

# %% The config is a dict, with dotted or nested keys.
config = load_config(
    {
        "name": "sums",
        "recipe": "sft",
        "initialization": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "data": {"held_out": 16},
        "trainer": {"global_batch_size": 8, "eval_interval": 2, "groups.slow.lr": 1e-3},
        "model.lora.rank": 8,
    }
    | given
)


# %% A callback adds a metric, and stops the run once the held-out loss has fallen by a tenth.
class StopWhenBetter(Callback):
    first_loss = None

    def after_evaluation(self, run, metrics):
        self.first_loss = self.first_loss or metrics["eval_loss"]
        if (gain := 1 - metrics["eval_loss"] / self.first_loss) > 0.1:
            run.stop()
        return {"eval_gain": gain}

    def after_save(self, run, checkpoint):
        print("Saved", checkpoint)


# %% Training returns the metrics and the model.
result = SFTTrainer(config, rows=rows, callbacks=[StopWhenBetter()]).train()
print(f"After update {result.step}, the held-out loss is {result.metrics['eval_gain']:.0%} lower.")
print(Sampler(result.model).answer("What is 3 plus 14?", Sampling(max_tokens=8)))
