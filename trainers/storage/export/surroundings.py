"""The towers, spare tensors and naming of the model that a run began with. Checkpoints do not repeat them."""

from typing import Any

from horizonlm_base.errors import UserError, log
from trainers.storage.origins import TOWERS, open_origin, recorded_surroundings
from trainers.storage.stored_model import StoredModel, Surroundings


def began_with_towers(metadata: dict[str, Any]) -> bool:
    return recorded_surroundings(metadata) == TOWERS


def find_surroundings(model: StoredModel) -> Surroundings | None:
    """A reward model is exported as a text model."""
    if model.architecture.has_reward_head:
        return None
    model = model.base or model
    while model.checkpoint and (recorded := recorded_surroundings(model.checkpoint.metadata)):
        try:
            origin = open_origin(model.checkpoint.metadata)
        except UserError as error:
            if recorded == TOWERS:
                raise UserError(
                    f"The export needs the model's towers, which checkpoints do not hold. {error} Restore that, or "
                    "pass --text-only for the text model alone."
                ) from error
            log.info(f"The initial model is gone, so the export lacks its {recorded}. It computes the same.")
            return None
        model = origin.base or origin
    return model.surroundings()
