"""What a `config.json` says about the quantisation of its weights. Schemes that cannot be widened are refused."""

from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, PositiveInt, ValidationError

from horizonlm_base.errors import UserError
from configs.schema.model import Quantization
from models.families import Config
from models.hf.config import TEXT_CONFIG
from models.hf.safetensors_header import FLOATS_BY_NAME

_MLX_KEY = "quantization"
_KEYS = "quantization_config", "compression_config", _MLX_KEY  # The second is compressed-tensors' older key.
_NAMES = {"gptq": "GPTQ", "awq": "AWQ", "nvfp4": "NVFP4", "hqq": "HQQ", "aqlm": "AQLM"}

Block = tuple[PositiveInt, PositiveInt]


class Scheme(NamedTuple):
    name: Literal["FP8", "MXFP4", "bitsandbytes' 4 bits"]
    dtype: Any
    """The type that the weights are widened to, if the config names one."""
    blocks: tuple[Block, ...] = ()
    """An FP8 scale may be for a block of any of these `(outputs, inputs)`, as well as for a tensor or an output."""
    codec: Quantization | None = None
    """This `model.quantize` keeps the codes."""


class _Weights(BaseModel):
    type: str = "int"
    num_bits: int = 8
    symmetric: bool = True
    block_structure: Block | None = None
    group_size: int | None = None

    @property
    def block(self) -> Block | None:
        return self.block_structure or ((1, self.group_size) if self.group_size and self.group_size > 0 else None)


class _Group(BaseModel):
    weights: _Weights | None = None


class _Settings(BaseModel):
    """The keys of all methods that bear on the stored weights."""

    quant_method: str | None = None
    quant_algo: str | None = None
    load_in_4bit: bool | None = None
    load_in_8bit: bool | None = None
    bnb_4bit_quant_type: str | None = None
    weight_block_size: Block | None = None
    expert_dtype: str | None = None
    format: str | None = None
    config_groups: dict[str, _Group] | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None

    @property
    def weights(self) -> list[_Weights]:
        return [group.weights for group in (self.config_groups or {}).values() if group.weights]


def read_scheme(config: Config, origin: str) -> Scheme | None:
    """Returns how a model's weights are quantised, or `None` if they are not."""
    parts = [part for part in (config, config.get(TEXT_CONFIG)) if isinstance(part, dict)]
    key, section = next(((key, part[key]) for key in _KEYS for part in parts if part.get(key)), (None, None))
    if key is None:
        return None
    try:
        settings = _Settings.model_validate(section)
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, (key, *problem["loc"])))
        raise UserError(
            f"The config.json of {origin} has a wrong {where}: {problem['input']!r:.80}. Restore it."
        ) from error
    if name := _unreadable(settings, config):
        raise UserError(
            f"{origin} is quantised with {name}, which HorizonLM does not read. Take the model that it was made from, "
            "or one in FP8, MXFP4 or bitsandbytes' 4 bits."
        )
    named = (str(part.get(key)) for part in parts for key in ("dtype", "torch_dtype"))
    dtype = next((FLOATS_BY_NAME[name] for name in named if name in FLOATS_BY_NAME), None)
    if settings.load_in_4bit:
        return Scheme("bitsandbytes' 4 bits", dtype, codec="nf4" if settings.bnb_4bit_quant_type == "nf4" else None)
    if settings.quant_method == "mxfp4":
        return Scheme("MXFP4", dtype, codec="mxfp4")
    blocks = [each.block for each in settings.weights] or [settings.weight_block_size or (128, 128)]
    return Scheme("FP8", dtype, tuple(filter(None, blocks)))


def without_scheme(config: Config) -> Config:
    """Returns the config of the same model with plain weights."""
    return {
        key: without_scheme(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _KEYS
    }


def _unreadable(settings: _Settings, config: Config) -> str | None:
    """Names the scheme, if it is one that cannot be widened."""
    method = settings.quant_method
    if config.get(_MLX_KEY):  # The method may still be that of the model that was converted.
        return "MLX"
    if settings.load_in_4bit:
        is_gpt_oss = config.get("model_type") == "gpt_oss"
        return "bitsandbytes, whose gpt-oss has Unsloth's own layout of experts" if is_gpt_oss else None
    if settings.load_in_8bit or method == "bitsandbytes":
        return "bitsandbytes' 8 bits"
    if method in ("fp8", "mxfp8", "mxfp4"):
        return "FP8 and experts in FP4" if settings.expert_dtype == "fp4" else None
    if method == "compressed-tensors":
        return (kind := _unreadable_compression(settings)) and f"compressed-tensors' {kind}"
    if method is None:
        return settings.quant_algo or "a method that it does not name"
    return _NAMES.get(method, method) + (f" ({settings.quant_algo})" if settings.quant_algo else "")


def _unreadable_compression(settings: _Settings) -> str | None:
    for each in settings.weights:
        if (each.type, each.num_bits, each.symmetric) != ("float", 8, True):
            return f"{'' if each.symmetric else 'asymmetric '}{each.type}{each.num_bits} ({settings.format})"
    if (sparsity := (settings.sparsity_config or {}).get("format", "dense")) != "dense":
        return str(sparsity)
    return "transforms" if settings.transform_config else None
