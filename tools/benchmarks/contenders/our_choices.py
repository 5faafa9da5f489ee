"""HorizonLM on the tasks `choices_N`, as in `tools.evaluate`. Settings: `tasks` (their folder), `precision`."""

from configs.schema.trainer import TasksConfig
from tools.benchmarks.contenders import job as common
from trainers.inspection.sampler import Sampler
from trainers.inspection.tasks import open_tasks
from trainers.storage.stored_model import open_model


def score(job: common.Job) -> None:
    names = (f"choices_{number}" for number in range(len(job.updates)))
    suites = [open_tasks(TasksConfig(names=[name], include_path=[job.setting["tasks"]])) for name in names]
    sampler = Sampler(open_model(job.model), job.setting["precision"], raw=True)
    model = sampler.queried()
    for suite in suites:
        documents = suite.score(model, sampler.tokenizer, None, details=True).documents
        common.report_update(0, log_probs=[log_prob for each in documents for log_prob, _ in each["filtered"]])


if __name__ == "__main__":
    score(common.Job.from_command_line())
