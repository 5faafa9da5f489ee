"""Choosing the attention back end."""

from models.attention.blockwise import blockwise_attention
from models.attention.layout import Attend
from models.attention.plain import plain_attention

BACKENDS: dict[str, Attend] = {"plain": plain_attention, "blockwise": blockwise_attention}


def choose_backend(requested: str) -> str:
    return "blockwise" if requested == "auto" else requested
