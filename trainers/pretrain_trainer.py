"""Pre-training: the loss of SFT, with every token a target."""

from collators.sft import PretrainCollator
from trainers.sft_trainer import SFTTrainer


class PretrainTrainer(SFTTrainer):
    Collator = PretrainCollator
    takes_images = False
