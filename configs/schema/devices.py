"""Keys under `mesh` and `distributed`."""

from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from configs.schema.base import Section

AxisSize = PositiveInt | Literal[-1]


class MeshConfig(Section):
    data_axis_size: AxisSize = 1
    """Devices along `data`, which runs across slices or nodes. On any one axis, -1 takes the remaining devices."""
    fsdp_axis_size: AxisSize = -1
    """Devices along `fsdp`."""
    expert_axis_size: AxisSize = 1
    """Devices that share each layer's experts. Tokens travel to them, and the experts stay."""
    sequence_axis_size: AxisSize = 1
    """Devices that share the tokens of one packed row."""
    tensor_axis_size: AxisSize = 1
    """Devices that share each layer's heads and MLP."""

    @property
    def sizes(self) -> dict[str, int]:
        return {name.removesuffix("_axis_size"): size for name, size in self}

    @model_validator(mode="after")
    def _check_one_free_axis(self) -> Self:
        if len(free := [f"mesh.{axis}_axis_size" for axis, size in self.sizes.items() if size == -1]) > 1:
            raise ValueError(f"only one axis can be -1; give {' or '.join(free)} a size")
        return self


class DistributedConfig(Section):
    initialize: Literal["auto"] | bool = "auto"
    """`auto` looks for signs of a job on several hosts, `true` has JAX ask the cluster, `false` trains alone."""
    coordinator_address: str | None = None
    """`host:port` of process 0; by default `JAX_COORDINATOR_ADDRESS`, or what the cluster says."""
    num_processes: PositiveInt | None = None
    """Processes in the job; by default `JAX_NUM_PROCESSES`, or what the cluster says."""
    process_id: NonNegativeInt | None = None
    """This process, from 0; by default `JAX_PROCESS_ID`, or what the cluster says."""
    startup_timeout: PositiveInt = 600
    """Seconds to wait for all hosts to start."""
    heartbeat_timeout: int = Field(default=100, ge=2)
    """Seconds after which a silent host counts as dead, and the others exit."""

    @model_validator(mode="after")
    def _check_is_on(self) -> Self:
        if self.initialize is False and self != DistributedConfig.model_construct(initialize=False):
            raise ValueError("its other keys have no effect with distributed.initialize=false; leave them out")
        return self
