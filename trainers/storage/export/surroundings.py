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
            log.warning(f"The export is the text model alone, without its {recorded}. {error} Restore it to get them.")
            return None
        model = origin.base or origin
    return model.surroundings()
