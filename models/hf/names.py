"""How our stacked `[in, out]` parameters correspond to Hugging Face's per-layer `[out, in]` tensors."""

from models.architecture import HEAD, LORA_A, LORA_B, is_adapter, is_stacked

_LEAVES = {"bias": "bias", LORA_A: "lora_A.weight", LORA_B: "lora_B.weight"}


def tensor_name(path: str, layer: int | None = None) -> str:
    """`layers/mlp/up_proj/kernel` of layer 3 is `model.layers.3.mlp.up_proj.weight`."""
    *modules, leaf = path.split("/")
    if is_stacked(path):
        modules.insert(1, str(layer))
    parts = [*modules, _LEAVES.get(leaf, "weight")]
    if is_adapter(path):  # as PEFT names it
        return ".".join(["base_model", "model", "model", *parts])
    return ".".join(parts if path == HEAD else ["model", *parts])


def is_transposed(path: str) -> bool:
    return path.endswith("/kernel") or is_adapter(path)
