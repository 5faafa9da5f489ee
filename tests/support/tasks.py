"""Local lm-eval task files of the three kinds, and their scores from lm-eval's own `hf` back end.

`python -m tests.support.tasks` stores those scores again, for the tests that run without PyTorch.
"""

import json
import random
import tempfile
from pathlib import Path

from tests.support import tiny

STORED = Path(__file__).parents[1] / "fixtures" / "task_scores.json"
NAMES = ["colours", "prose", "echo"]
CASES = {
    "plain": ([], {}, {}),
    "chat": (
        ["--apply-chat-template", "--num-fewshot", 2, "--system", "Be brief.", "--limit", 3],
        {"apply_chat_template": True, "num_fewshot": 2, "system_instruction": "Be brief.", "limit": 3},
        {},
    ),
    "short": (["--context-length", 24, "--num-fewshot", 1], {"num_fewshot": 1}, {"max_length": 24}),
}
"""Our options, and the same as arguments of lm-eval's `simple_evaluate` and of its model."""


def write_task(folder, name, rows, **keys):
    data = {"data_files": {"test": str(tiny.write_rows(folder / f"{name}.jsonl", rows))}}
    task = {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test", "fewshot_split": "test"}
    (folder / f"{name}.yaml").write_text(json.dumps(task | keys))
    return folder


def write_tasks(folder):
    chance = random.Random(0)

    def words(most):
        return " ".join(chance.choices(["red", "green", "blue", "up", "é"], k=chance.randint(1, most)))

    def metrics(*names):
        return [{"metric": name} for name in names]

    questions = [{"q": words(6), "choices": [words(3), words(2), "x", "y"], "gold": n % 4} for n in range(7)]
    choosing = {"doc_to_text": "Q: {{q}}\nA:", "doc_to_choice": "choices", "doc_to_target": "gold"}
    scores = metrics("acc", "acc_norm", "acc_mutual_info")  # the last also asks without a context
    write_task(folder, "colours", questions, output_type="multiple_choice", metric_list=scores, **choosing)
    reading = {"doc_to_text": "", "doc_to_target": "text", "num_fewshot": 0}
    texts, scores = [{"text": words(20)} for _ in range(4)], metrics("byte_perplexity", "bits_per_byte")
    write_task(folder, "prose", texts, output_type="loglikelihood_rolling", metric_list=scores, **reading)
    answering = {
        "doc_to_text": "{{q}}",
        "doc_to_target": "a",
        "gen_prefix": "So:",
        "metric_list": metrics("exact_match"),
    }
    settings = {"until": ["\n", "kk", "3"], "max_gen_toks": 10, "do_sample": False}
    rows = [{"q": words(8), "a": "6"} for _ in range(5)]
    return write_task(folder, "echo", rows, output_type="generate_until", generation_kwargs=settings, **answering)


def write_model(folder):
    return tiny.write_model(folder, tie_word_embeddings=False, eos_token_id=[256, 258])


def scores_of_hf(model, folder, case):
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    _, options, of_model = CASES[case]
    manager = TaskManager(include_path=str(folder), include_defaults=False)
    backend = HFLM(str(model), device="cpu", dtype="float32", **of_model)
    found = simple_evaluate(model=backend, tasks=NAMES, task_manager=manager, **options)
    metrics = {
        f"{task}/{key.removesuffix(',none')}": value
        for task, values in found["results"].items()
        for key, value in values.items()
        if key.endswith(",none") and value != "N/A"
    }
    responses = {task: [each["filtered_resps"] for each in found["samples"][task]] for task in NAMES}
    return json.loads(json.dumps({"metrics": metrics, "responses": responses}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        places = write_model(Path(scratch, "model")), write_tasks(Path(scratch, "tasks"))
        STORED.write_text(json.dumps({case: scores_of_hf(*places, case) for case in CASES}) + "\n")
