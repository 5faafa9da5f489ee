"""Keys under `mesh` and `distributed`."""

from typing import Literal, Self

from pydantic import PositiveInt, model_validator

from configs.schema.base import Section


class MeshConfig(Section):
    data_axis_size: PositiveInt | Literal[-1] = 1
    """Devices along `data`; -1 takes the remaining ones."""
    fsdp_axis_size: PositiveInt | Literal[-1] = -1
    """Devices along `fsdp`; -1 takes the remaining ones."""

    @model_validator(mode="after")
    def _check_one_free_axis(self) -> Self:
        if self.data_axis_size == self.fsdp_axis_size == -1:
            raise ValueError("only one axis can be -1; give mesh.fsdp_axis_size or mesh.data_axis_size a size")
        return self


class DistributedConfig(Section):
    initialize: Literal["auto"] | bool = "auto"
    """`auto` looks for signs of a multi-host job; `false` trains on this host alone."""
