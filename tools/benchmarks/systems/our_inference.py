"""HorizonLM in the suites that run inference: `generate`, `choices` and `grpo`."""

from pathlib import Path
from typing import Any

import numpy as np

from collators.chat.tokenizer import load_tokenizer
from configs.loading import load_config
from horizonlm_store.model_files import generation_settings
from horizonlm_store.stored_model import open_model
from models.sampling.settings import Sampling
from models.weights import load_arrays
from tools.benchmarks.systems import job as common
from tools.benchmarks.systems.ours import make_config
from trainers.inference.model import InferenceModel
from trainers.step.layout import ModelLayout


def generate(job: common.Job) -> None:
    """Sample `group` answers of up to `max_tokens` for each prompt."""
    stored, folder = open_model(job.model), Path(job.model)
    layout = ModelLayout.from_config(make_config(job.model, task="sft"), stored.architecture)
    params = load_arrays(stored.weights(), layout.params)
    stops = generation_settings([folder], None, None)["eos_token_id"]
    model, sampling = InferenceModel(layout, lambda: params, stops), Sampling(job.setting["max_tokens"], 1.0)
    for number, update in enumerate(job.updates):
        prompts = [episode.tokens for episode in update]
        answers = model.answers(prompts, sampling._replace(seed=number, n=job.setting["group"]))
        lengths = {f"length_percentile_{n}": np.percentile(list(map(len, answers)), n) for n in (10, 50, 90, 100)}
        common.report_update(0, tokens=sum(map(len, answers)), prompt_tokens=sum(map(len, prompts)), parts=lengths)


def score(job: common.Job) -> None:
    """Score the tasks `choices_N` in the folder `tasks`, as `horizonlm evaluate` does."""
    from configs.schema.trainer import TasksConfig
    from trainers.evaluation.tasks import open_tasks
    from trainers.inference.sampler import Sampler

    names = (f"choices_{number}" for number in range(len(job.updates)))
    suites = [open_tasks(TasksConfig(names=[name], include_path=[job.setting["tasks"]])) for name in names]
    sampler = Sampler(open_model(job.model), job.setting["precision"], raw=True)
    for suite in suites:
        documents = suite.score(sampler.model, sampler.tokenizer, None, details=True).documents
        common.report_update(0, log_probs=[log_prob for each in documents for log_prob, _ in each["filtered"]])


def train(job: common.Job, scratch: str) -> None:
    """Run whole GRPO steps, from the rows to the update."""
    from trainers.grpo_trainer import GRPOTrainer
    from trainers.runner.callbacks import Callback, Running

    tokenizer, group, longest = (
        load_tokenizer(Path(job.model), job.model),
        job.setting["group"],
        job.setting["max_tokens"],
    )
    prompts = [episode.tokens for update in job.updates for episode in update]
    optimizer = {
        "lr": common.RL_LR,
        "b1": common.B1,
        "b2": common.B2,
        "eps": common.EPS,
        "warmup_steps": 0,
        "decay_steps": 0,
    }
    trainer = {
        "run_dir": scratch,
        "global_batch_size": len(job.updates[0]),
        "num_generations": group,
        "groups.slow": optimizer,
    }
    collator = {"max_length": max(map(len, prompts)) + longest, "max_completion_length": longest}
    config = load_config(
        {
            "name": "grpo",
            "initialization": job.model,
            "trainer": trainer,
            "data": {"shuffle": False, "collator": collator},
        }
    )
    counts: dict[str, int] = {}

    def reward(prompts: list[str], completion_ids: list[list[int]]) -> list[float]:
        seen = sum(len(tokenizer.encode(text, add_special_tokens=False)) for text in prompts[::group])
        counts.update(tokens=sum(map(len, completion_ids)), prompt_tokens=seen)
        return common.reward(completion_ids)

    class Report(Callback):
        def after_update(self, run: Running, metrics: Any) -> None:
            parts = {name: value for name, value in metrics.items() if name.startswith(("time/", "sampling/"))}
            common.report_update(metrics["loss"], **counts, parts=parts)

    rows = [{"prompt": tokenizer.decode(tokens)} for tokens in prompts]
    GRPOTrainer(config, rows, callbacks=[Report()], rewards=[reward]).train()


if __name__ == "__main__":
    common.run_inference(train, {"generate": generate, "choices": score})
