"""Running lm-eval-harness's tasks on our decoder. It is an optional dependency, so only the submodules import it."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from horizonlm_base.errors import UserError
from configs.schema.trainer import TasksConfig

if TYPE_CHECKING:
    from trainers.evaluation.tasks.suite import Suite


def open_tasks(keys: TasksConfig, **options: Any) -> "Suite":
    """Load the tasks that `keys` name. `options` are passed on to `Suite`."""
    if find_spec("lm_eval") is None:
        raise UserError("Tasks need lm-eval-harness, from the extra `eval`: pip install 'lm-eval>=0.4.13,<0.5'")
    from trainers.evaluation.tasks.suite import Suite

    return Suite(keys, **options)
