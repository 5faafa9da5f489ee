"""lm-eval-harness's tasks on our decoder. Only the modules inside import it, since it is an extra."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from horizonlm_base.errors import UserError
from configs.schema.trainer import TasksConfig

if TYPE_CHECKING:
    from trainers.inspection.tasks.suite import Suite

TASK_METRICS = "eval_tasks/"
"""Starts the name of a task's score among a run's metrics."""


def open_tasks(keys: TasksConfig, **options: Any) -> "Suite":
    """`options` are those of `Suite`."""
    if find_spec("lm_eval") is None:
        raise UserError("Tasks need lm-eval-harness, from the extra `eval`: pip install 'lm-eval>=0.4.13,<0.5'")
    from trainers.inspection.tasks.suite import Suite

    return Suite(keys, **options)
