"""The PyTorch peers of `our_inference`: `transformers`' sampling, lm-eval's `hf` back end, and TRL's `GRPOTrainer`.

They take the same settings, and also `engine`, `precision`, and `batch` or `prompts_at_once`.
"""

import math
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, ContinuousBatchingConfig, GenerationConfig

from tools.benchmarks.systems import job as common

_PAGE_TOKENS = 32  # Continuous batching shares only the whole pages of a prompt.


def generate(job: common.Job) -> None:
    model = AutoModelForCausalLM.from_pretrained(job.model, dtype=getattr(torch, job.setting["precision"]))
    stops, engine = torch.tensor(model.generation_config.eos_token_id), job.setting["engine"]
    settings = GenerationConfig(
        do_sample=True,
        top_k=0,
        max_new_tokens=job.setting["max_tokens"],
        num_return_sequences=job.setting["group"],
        eos_token_id=stops.tolist(),
        pad_token_id=0,
        cache_implementation="static" if engine == "static cache" else None,
    )

    def in_one_batch(prompts: list[list[int]]) -> list[int]:
        ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, prompts)), True, -1, "left")
        answers = model.generate(ids.clamp(min=0), settings, attention_mask=(ids >= 0).long())[:, ids.shape[1] :]
        return ((torch.isin(answers, stops).cumsum(1) == 0).sum(1) + 1).clamp(max=answers.shape[1]).tolist()

    torch.manual_seed(0)
    for update in job.updates:
        prompts = [episode.tokens for episode in update]
        if engine == "continuous":
            paging = ContinuousBatchingConfig(**_paging(job))
            outputs = model.generate_batch(prompts, settings, paging, progress_bar=False, warmup=False)
            lengths = [len(output.generated_tokens) for output in outputs.values()]
        else:
            size = job.setting.get("prompts_at_once", len(prompts))
            lengths = [
                length for at in range(0, len(prompts), size) for length in in_one_batch(prompts[at : at + size])
            ]
        if len(lengths) != len(prompts) * job.setting["group"]:
            raise ValueError(f"it gave {len(lengths)} answers")
        common.report_update(0, tokens=sum(lengths), prompt_tokens=sum(map(len, prompts)))


def _paging(job: common.Job) -> dict[str, int]:
    """Size the paged cache for all answers at once. By default it would take most of the machine's memory."""
    longest = max(len(episode.tokens) for update in job.updates for episode in update) + job.setting["max_tokens"]
    pages = len(job.updates[0]) * job.setting["group"] * (math.ceil(longest / _PAGE_TOKENS) + 1)
    return {"page_size": _PAGE_TOKENS, "num_blocks": 2 * pages, "max_batch_tokens": 256}


def score(job: common.Job) -> None:
    from lm_eval.evaluator import evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=job.setting["tasks"], include_defaults=False)
    loaded = [manager.load([f"choices_{number}"]) for number in range(len(job.updates))]
    model = HFLM(job.model, device="cpu", dtype=job.setting["precision"], batch_size=job.setting["batch"])
    for tasks in loaded:
        (documents,) = evaluate(lm=model, task_dict=tasks, bootstrap_iters=0)["samples"].values()
        common.report_update(0, log_probs=[log_prob for each in documents for log_prob, _ in each["filtered_resps"]])


def train(job: common.Job, scratch: str) -> None:
    import datasets
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    from tools.benchmarks.systems.trl_trainers import shared_settings

    tokenizer, group, engine = AutoTokenizer.from_pretrained(job.model), job.setting["group"], job.setting["engine"]
    counts: dict[str, int] = {}

    def reward(prompts: list[str], completion_ids: list[list[int]], **_: Any) -> list[float]:
        seen = sum(len(tokenizer.encode(text, add_special_tokens=False)) for text in prompts[::group])
        counts.update(tokens=sum(map(len, completion_ids)), prompt_tokens=seen)
        return common.reward(completion_ids)

    class Report(TrainerCallback):
        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            if "loss" in logs:
                common.report_update(float(logs["loss"]), **counts)

    # TRL itself knows only the tokenizer's end, which is also what pads an answer after another stop token.
    model = AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32)
    stops, is_on_cpu = model.generation_config.eos_token_id, not torch.cuda.is_available()
    config = GRPOConfig(
        **shared_settings(job, scratch, job.setting["batch"], len(job.updates[0]) * group)
        | {"learning_rate": common.RL_LR, "use_cpu": is_on_cpu},
        generation_kwargs={"stop_token_ids" if engine == "vllm" else "eos_token_id": stops},
        use_vllm=engine == "vllm",
        vllm_mode="colocate",
        num_generations=group,
        max_completion_length=job.setting["max_tokens"],
        shuffle_dataset=False,
        cache_implementation="static" if engine == "static cache" else None,
        use_transformers_continuous_batching=engine == "continuous",
        transformers_continuous_batching_config=_paging(job) if engine == "continuous" and is_on_cpu else None,
    )
    rows = [{"prompt": tokenizer.decode(episode.tokens)} for update in job.updates for episode in update]
    GRPOTrainer(
        model, reward, config, datasets.Dataset.from_list(rows), processing_class=tokenizer, callbacks=[Report()]
    ).train()


if __name__ == "__main__":
    common.run_inference(train, {"generate": generate, "choices": score})
