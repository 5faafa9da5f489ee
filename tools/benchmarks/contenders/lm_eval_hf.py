"""lm-eval's own `hf` back end on the tasks `choices_N`. Settings: ours, and `batch`."""

from lm_eval.evaluator import evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from tools.benchmarks.contenders import job as common


def score(job: common.Job) -> None:
    manager = TaskManager(include_path=job.setting["tasks"], include_defaults=False)
    loaded = [manager.load([f"choices_{number}"]) for number in range(len(job.updates))]
    model = HFLM(job.model, device="cpu", dtype=job.setting["precision"], batch_size=job.setting["batch"])
    for tasks in loaded:
        (documents,) = evaluate(lm=model, task_dict=tasks, bootstrap_iters=0)["samples"].values()
        common.report_update(0, log_probs=[log_prob for each in documents for log_prob, _ in each["filtered_resps"]])


if __name__ == "__main__":
    score(common.Job.from_command_line())
