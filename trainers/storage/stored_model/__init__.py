"""A `MODEL`: a run folder, a checkpoint folder, a Hugging Face folder, a PEFT adapter or a Hub id."""

from trainers.storage.stored_model.model import StoredModel, Surroundings
from trainers.storage.stored_model.opening import NO_ADAPTER, find_tokenizer, from_checkpoint, open_model

__all__ = ["NO_ADAPTER", "StoredModel", "Surroundings", "find_tokenizer", "from_checkpoint", "open_model"]
