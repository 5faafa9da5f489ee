"""Dense Granite 4.0: Granite, in the files of a family whose other members have Mamba layers or experts."""

import dataclasses
import math

from models.families import FULL, Config, granite

_ATTENTION = "attention"


def read_config(config: Config) -> Config:
    if set(config.get("layer_types") or ["mamba"]) - {_ATTENTION, FULL}:
        raise ValueError("its layer_types have Mamba layers; take a Granite 4 without an h in its name")
    if config.get("position_embedding_type") != "rope":
        raise ValueError("its position_embedding_type is not rope")
    return config | {"layer_types": None, "intermediate_size": config["shared_intermediate_size"]}


def write_config(config: Config) -> Config:
    return config | {
        "layer_types": [_ATTENTION] * config["num_hidden_layers"],
        "num_experts_per_tok": 0,
        "shared_intermediate_size": config["intermediate_size"],
        "mamba_n_heads": math.gcd(128, 2 * config["hidden_size"]),  # transformers checks it, though no layer uses it.
    }


FAMILY = dataclasses.replace(
    granite.FAMILY,
    class_name="GraniteMoeHybridForCausalLM",
    defaults={"num_local_experts": 8, "shared_intermediate_size": 1024},
    fixed={"num_local_experts": 0, "position_embedding_type": "rope"},
    read_config=read_config,
    write_config=write_config,
    renamed={".mlp.down_proj.": ".shared_mlp.output_linear."},
    stored_modules={"shared_mlp.input_linear": ("mlp.gate_proj", "mlp.up_proj")},
)
