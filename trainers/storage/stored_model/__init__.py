"""A `MODEL`: a run folder, a checkpoint folder, a Hugging Face folder, a PEFT adapter or a Hub id."""

from trainers.storage.stored_model.model import StoredModel, Surroundings
from trainers.storage.stored_model.opening import find_tokenizer, from_checkpoint, open_model

__all__ = ["StoredModel", "Surroundings", "find_tokenizer", "from_checkpoint", "open_model"]
