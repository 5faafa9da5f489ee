"""HorizonLM from Python. These names keep working in every later release; docs/python.md describes them."""

from configs.errors import UserError, run_command
from configs.loading import load_config
from models.generation import Sampling
from sharding.platforms import PLATFORMS
from trainers.dpo_trainer import DPOTrainer
from trainers.export.adapter_folder import export_adapter
from trainers.export.model_folder import export_model
from trainers.horizon_lm_trainer import HorizonLMTrainer
from trainers.inference.sampler import Sampler
from trainers.pretrain_trainer import PretrainTrainer
from trainers.sft_trainer import SFTTrainer
from trainers.step.cross_entropy import Predictions
from trainers.step.programs import Sums
from trainers.stored_model import open_model
from trainers.trainer import Trainer

__all__ = [
    "PLATFORMS",
    "DPOTrainer",
    "HorizonLMTrainer",
    "Predictions",
    "PretrainTrainer",
    "SFTTrainer",
    "Sampler",
    "Sampling",
    "Sums",
    "Trainer",
    "UserError",
    "export_adapter",
    "export_model",
    "load_config",
    "open_model",
    "run_command",
]
