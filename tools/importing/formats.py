"""Telling a file's format by its keys."""

from typing import Any

from horizonlm_base.errors import UserError
from tools.importing import controlllm, easydel, horizon, pandallm, training_arguments, trl_run
from tools.importing.ledger import Ledger

# The most specific first: several of them also have keys of `TrainingArguments`.
_FORMATS = {
    "a checkpoint's metadata": (("config.trainer.global_batch_size",), horizon.translate),
    "a TRL run's summary": (("trainer_args.learning_rate",), trl_run.translate),
    "ControlLLM": (("batch_size_training", "batching_strategy"), controlllm.translate),
    "PandaLLM": (("read_tensor._target_", "collator.max_seq_length"), pandallm.translate),
    "EasyDeL": (("total_batch_size", "trainer_config_class"), easydel.translate),
    "TRL or TrainingArguments": (training_arguments.TELLING_KEYS, training_arguments.translate),
}
# These share many keys with `TrainingArguments`, and mean another run by the rest.
_OTHER_TRAINERS = {
    "Axolotl": ("base_model", "sequence_len", "micro_batch_size", "lora_target_linear", "sample_packing"),
    "LLaMA-Factory": ("finetuning_type", "cutoff_len", "stage", "lora_target", "dataset_dir"),
    "ms-swift": ("train_type", "tuner_type", "sft_type"),
    "torchtune": ("model._component_",),
}


def translate(source: dict[str, Any], devices: int | None, rows: int | None) -> Ledger:
    for name, (telling_keys, translate_format) in _FORMATS.items():
        if translate_format is training_arguments.translate:
            _refuse_other_trainers(source)
        if source.keys() & telling_keys:
            ledger = Ledger(source, devices, rows, name)
            translate_format(ledger)
            ledger.prefix = ""
            ledger.must_be("*", "the importer does not know this key")
            return ledger
    raise UserError(f"The file's keys are of no known format. The formats are: {'; '.join(_FORMATS)}.")


def _refuse_other_trainers(source: dict[str, Any]) -> None:
    for name, telling_keys in _OTHER_TRAINERS.items():
        if found := sorted(source.keys() & telling_keys):
            raise UserError(
                f"By {', '.join(found)}, this is a config of {name}, which cannot be imported. No recipe was written. "
                "Start from name=sft or name=dpo: given one of this file's keys, the command names ours for it."
            )
