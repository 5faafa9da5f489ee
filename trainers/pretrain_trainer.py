"""Pre-training: the loss of SFT, with every token a target."""

from typing import Any

from collators.sft import PretrainCollator
from trainers.sft_trainer import SFTTrainer


class PretrainTrainer(SFTTrainer):
    def make_collator(self, tokenizer: Any) -> PretrainCollator:
        return PretrainCollator(self.config.data.collator, tokenizer)
