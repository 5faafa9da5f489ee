"""Tracing the step takes most of a tiny run's time, so the runs of one process share equal programs."""

import json

from configs.registry import OBJECTIVES, target_of
from trainers.step.programs import Programs

_NOT_TRACED = {"global_batch_size", "max_grad_norm"}
_SCHEDULE = {"lr", "schedule", "warmup_steps", "decay_steps", "stable_steps", "min_lr_ratio"}
_known = {}


def programs_for(layout, row_sums, attention, plan, target_extras):
    objective = row_sums.__self__
    if target_of(type(objective)) not in OBJECTIVES:
        return Programs(layout, row_sums, attention, plan, target_extras)
    keys = {
        key: value for key, value in objective.config.trainer.without_harmless_keys().items() if key not in _NOT_TRACED
    }
    keys["groups"] = {
        name: {k: v for k, v in group.items() if k not in _SCHEDULE} for name, group in keys["groups"].items()
    }
    settings = json.dumps([keys, objective.config.data.collator.examples_in_a_row])
    companions = [(each.companion, each.model.params) for each in layout.companions.values()]
    arrays = layout.compute_params, layout.params, layout.optimizer_state, layout.selection, companions
    key = (
        settings,
        repr((arrays, attention)),
        layout.architecture,
        layout.mesh,
        layout.platform,
        layout.compute_dtype,
        plan,
    )
    return _known.setdefault(key, Programs(layout, row_sums, attention, plan, target_extras))
