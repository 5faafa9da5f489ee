"""The public Python interface. These names keep working in every later release; docs/python.md describes them."""

from horizonlm_base.errors import UserError, run_command
from configs.loading import load_config
from configs.schema.base import Harmless, NamesInput
from horizonlm_store.export.adapter_folder import export_adapter
from horizonlm_store.export.gguf_file import export_gguf
from horizonlm_store.export.model_folder import export_model
from horizonlm_store.stored_model import open_model
from models.sampling.settings import Sampling
from sharding.platforms import PLATFORMS
from trainers.distill_trainer import DistillTrainer
from trainers.dpo_trainer import DPOTrainer
from trainers.grpo_trainer import GRPOTrainer
from trainers.horizon_lm_trainer import HorizonLMTrainer
from trainers.inference.sampler import Sampler
from trainers.kto_trainer import KTOTrainer
from trainers.orpo_trainer import ORPOTrainer
from trainers.pretrain_trainer import PretrainTrainer
from trainers.reward_trainer import RewardTrainer
from trainers.runner.callbacks import Callback, Running
from trainers.runner.result import Result
from trainers.sft_trainer import SFTTrainer
from trainers.simpo_trainer import SimPOTrainer
from trainers.step.predictions import Companion, Following, Precomputing, Predictions, Sums
from trainers.trainer import Trainer

__all__ = [
    "PLATFORMS",
    "Callback",
    "Companion",
    "DPOTrainer",
    "DistillTrainer",
    "Following",
    "GRPOTrainer",
    "Harmless",
    "HorizonLMTrainer",
    "KTOTrainer",
    "NamesInput",
    "ORPOTrainer",
    "Precomputing",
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
