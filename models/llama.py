"""The decoder under the name that `model._target_` has for it."""

from models.decoder import Decoder as LlamaForCausalLM

__all__ = ["LlamaForCausalLM"]
