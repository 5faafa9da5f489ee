"""How our stacked `[in, out]` parameters correspond to Hugging Face's per-layer `[out, in]` tensors."""

from models.architecture import HEAD, is_stacked


def tensor_name(path: str, layer: int | None = None) -> str:
    """`layers/mlp/up_proj/kernel` of layer 3 is `model.layers.3.mlp.up_proj.weight`."""
    modules = path.split("/")[:-1]
    if is_stacked(path):
        modules.insert(1, str(layer))
    return ".".join([*modules, "weight"] if path == HEAD else ["model", *modules, "weight"])


def is_transposed(path: str) -> bool:
    return path.endswith("/kernel")
