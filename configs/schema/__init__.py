"""The typed schema of a run's config, one module a section."""

from configs.schema.data import CollatorConfig, DataConfig, DatasetConfig
from configs.schema.devices import DistributedConfig, MeshConfig
from configs.schema.model import (
    ArchitectureConfig,
    LoraConfig,
    ModelConfig,
    Recompute,
    ShardingConfig,
    ShardingRule,
)
from configs.schema.optimization import FrozenLayers, GroupConfig, TrainedLayers
from configs.schema.rope import RopeConfig
from configs.schema.run import RunConfig
from configs.schema.trainer import CheckpointConfig, Interval, TrainerConfig

__all__ = [
    "ArchitectureConfig",
    "CheckpointConfig",
    "CollatorConfig",
    "DataConfig",
    "DatasetConfig",
    "DistributedConfig",
    "FrozenLayers",
    "GroupConfig",
    "Interval",
    "LoraConfig",
    "MeshConfig",
    "ModelConfig",
    "Recompute",
    "RopeConfig",
    "RunConfig",
    "ShardingConfig",
    "ShardingRule",
    "TrainedLayers",
    "TrainerConfig",
]
