"""The schema of a run's config, as pydantic models. `RunConfig` is its root."""

from configs.schema.data import CollatorConfig, DataConfig, DatasetConfig
from configs.schema.model import (
    ArchitectureConfig,
    LoraConfig,
    ModelConfig,
    Recompute,
    RopeConfig,
    ShardingConfig,
    ShardingRule,
)
from configs.schema.optimization import FrozenLayers, GroupConfig, TrainedLayers
from configs.schema.run import DistributedConfig, MeshConfig, RunConfig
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
