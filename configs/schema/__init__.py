"""The typed schema of a run's config, one module a section."""

from configs.schema.data import CollatorConfig, DataConfig, DatasetConfig
from configs.schema.devices import DistributedConfig, MeshConfig
from configs.schema.model import ArchitectureConfig, ModelConfig, Recompute, RopeConfig, ShardingConfig
from configs.schema.run import RunConfig
from configs.schema.trainer import CheckpointConfig, FrozenLayers, GroupConfig, TrainerConfig

__all__ = [
    "ArchitectureConfig",
    "CheckpointConfig",
    "CollatorConfig",
    "DataConfig",
    "DatasetConfig",
    "DistributedConfig",
    "FrozenLayers",
    "GroupConfig",
    "MeshConfig",
    "ModelConfig",
    "Recompute",
    "RopeConfig",
    "RunConfig",
    "ShardingConfig",
    "TrainerConfig",
]
