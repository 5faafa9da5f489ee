"""HorizonLM from Python. These names keep working in every later release; docs/python.md describes them."""

from horizonlm_base.errors import UserError, run_command
from configs.loading import load_config
from configs.schema.base import Harmless, NamesInput
from models.generation import Sampling
from sharding.platforms import PLATFORMS
from trainers.distill_trainer import DistillTrainer
from trainers.dpo_trainer import DPOTrainer
from trainers.grpo_trainer import GRPOTrainer
from trainers.horizon_lm_trainer import HorizonLMTrainer
from trainers.inspection.sampler import Sampler
from trainers.kto_trainer import KTOTrainer
from trainers.orpo_trainer import ORPOTrainer
from trainers.pretrain_trainer import PretrainTrainer
from trainers.reward_trainer import RewardTrainer
from trainers.sft_trainer import SFTTrainer
from trainers.simpo_trainer import SimPOTrainer
from trainers.step.companion import Companion
from trainers.step.predictions import Predictions, Sums
from trainers.storage.export.adapter_folder import export_adapter
from trainers.storage.export.gguf_file import export_gguf
from trainers.storage.export.model_folder import export_model
from trainers.storage.stored_model import open_model
from trainers.trainer import Trainer
from trainers.training.callbacks import Callback, Running
from trainers.training.result import Result

__all__ = [
    "PLATFORMS",
    "Callback",
    "Companion",
    "DPOTrainer",
    "DistillTrainer",
    "GRPOTrainer",
    "Harmless",
    "HorizonLMTrainer",
    "KTOTrainer",
    "NamesInput",
    "ORPOTrainer",
    "Predictions",
    "PretrainTrainer",
    "Result",
    "RewardTrainer",
    "Running",
    "SFTTrainer",
    "Sampler",
    "Sampling",
    "SimPOTrainer",
    "Sums",
    "Trainer",
    "UserError",
    "export_adapter",
    "export_gguf",
    "export_model",
    "load_config",
    "open_model",
    "run_command",
]
