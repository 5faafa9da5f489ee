"""Llama 2 and 3, and SmolLM2: the decoder as it is."""

from models.families import Family

FAMILY = Family("LlamaForCausalLM")
