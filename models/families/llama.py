"""Llama 2 and 3, and SmolLM2: rotary grouped-query attention and a SwiGLU MLP, each after an RMS norm."""

from models.families import Family

FAMILY = Family("LlamaForCausalLM")
