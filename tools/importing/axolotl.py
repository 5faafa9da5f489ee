"""Axolotl's config. It hands most keys on to transformers and TRL, under other names and with other defaults."""

import math

from horizonlm_base.errors import UserError
from configs.schema.model import LoraConfig
from tools.importing import objectives, rollouts, training_arguments
from tools.importing.adapters import carry_lora
from tools.importing.axolotl_data import carry_data, pretrains
from tools.importing.common import (
    carry_template_arguments,
    count_examples_in_packed_batch,
    count_sharing_devices_once,
    push_final_model,
)
from tools.importing.ledger import CARRIED, DEAD, GROUP, OFF, OTHERWISE, PRECISION, SAME, UNNEEDED, Ledger

_SPELLING = {
    "per_device_train_batch_size": "micro_batch_size",
    "num_train_epochs": "num_epochs",
    "optim": "optimizer",
    "lr_scheduler_type": "lr_scheduler",
    "max_prompt_length": "max_prompt_len",
    "label_smoothing": "dpo_label_smoothing",
    "use_weighting": "dpo_use_weighting",
    "loss_type": "dpo_loss_type",
    "desirable_weight": "kto_desirable_weight",
    "undesirable_weight": "kto_undesirable_weight",
    "use_rslora": "peft_use_rslora",
    "use_dora": "peft_use_dora",
}
_DEFAULTS = {"num_train_epochs": 1, "lr_scheduler_type": "cosine", "save_total_limit": 4, "lora_r": None}
_RL = {
    "dpo": objectives.carry_dpo,
    "ipo": objectives.carry_dpo,
    "kto": objectives.carry_kto,
    "orpo": objectives.carry_orpo,
    "simpo": objectives.carry_simpo,
    "grpo": rollouts.carry_grpo,
}
_KERNEL_PLUGINS = ("axolotl.integrations.liger.", "axolotl.integrations.cut_cross_entropy.")
_PASSED_OVER = {
    (OTHERWISE, PRECISION): "embeddings_skip_upcast",
    (OTHERWISE, "a run stops only if its loss is not finite"): "loss_watchdog_*",
    (SAME, "the model's own config and tokenizer say what they are"): """model_type type_of_model tokenizer_type
        is_*_derived_model""",
    (SAME, "a row's form is told by its columns"): "skip_prepare_dataset",
    (UNNEEDED, "HorizonLM shards, packs and fits memory by itself"): """flash_attention flash_attn_* flex_attention
        sdp_attention xformers_attention eager_attention lora_*_kernel unsloth_* cut_cross_entropy gc_steps ddp vllm
        chunked_cross_entropy* sample_packing_* multipack_real_batches device_map gpu_memory_limit low_cpu_mem_usage
        lora_on_cpu dp_replicate_size dp_shard_size heads_k_stride ring_attn_func dpo_padding_free
        dpo_use_logits_to_keep special_tokens.pad_token""",
    (UNNEEDED, "the data pipeline is our own"): """dataset_prepared_path dataset_processes hf_use_auth_token
        tokenizer_use_fast""",
    (UNNEEDED, "it concerns only logging or evaluation"): """wandb_* use_wandb mlflow_* use_mlflow hf_mlflow_* comet_*
        use_comet evals_per_epoch strict""",
    (UNNEEDED, "the same command resumes, from the folder that follows the name"): "auto_resume_from_checkpoints",
}


def translate(ledger: Ledger) -> None:
    ledger.spelling, ledger.defaults = dict(_SPELLING), dict(_DEFAULTS)
    ledger.set_name("wandb_name" if ledger.get("wandb_name") else "output_dir")
    _model(ledger)
    training_arguments.carry_order(ledger)
    ledger.set("data.collator.max_length", ledger.count("sequence_len", 512), "sequence_len")
    _batch(ledger)
    _objective(ledger)
    carry_data(ledger)
    carry_template_arguments(ledger)
    if ledger.number("max_steps", 0) > 0 and ledger.get("warmup_steps") is None:
        ledger.mark("num_train_epochs", CARRIED, f"{GROUP}.warmup_steps")
    training_arguments.carry_optimization(ledger, default_rate=None)
    _schedule(ledger)
    _adapter(ledger)
    _outputs(ledger)
    if all(plugin.startswith(_KERNEL_PLUGINS) for plugin in ledger.words("plugins")):
        ledger.mark("plugins", UNNEEDED, "these only bring faster kernels")
    ledger.must_be("plugins trainer_cls trl.rollout_func", "it names code, which is never run here")
    ledger.must_equal("peft_init_lora_weights", "an adapter starts without effect", True)
    ledger.must_equal("num_labels", "a reward model has one label", 1)
    ledger.must_equal("pretrain_multipack_attn", "packed texts never attend to each other", True)
    changes = "overrides_of_model_* model_config model_kwargs tokenizer_legacy"
    ledger.must_equal(changes, "the model and the tokenizer are taken as their files have them", {})
    ledger.mark_each(_PASSED_OVER)
    training_arguments.settle_the_rest(ledger)


def _model(ledger: Ledger) -> None:
    ledger.set_model("base_model")
    ledger.carry("revision_of_model", "initialization_revision")
    ledger.must_be("base_model_config", "the model's own config is read", ledger.get("base_model"))
    ledger.carry("tokenizer_config", "data.collator.tokenizer_url")
    for key in ("bf16", "fp16"):
        if ledger.get(key) is None and ledger.has(longer := {"bf16": "bfloat16", "fp16": "float16"}[key]):
            ledger.spelling[key] = longer
    if ledger.get("bf16", "auto") == "auto":
        ledger.set("model.compute_dtype", "auto", "bf16 fp16")
    else:
        training_arguments.carry_precision(ledger)


def _batch(ledger: Ledger) -> None:
    rows = ledger.count("micro_batch_size", 1)
    if ledger.get("batch_size") and not ledger.get("gradient_accumulation_steps"):
        ledger.defaults["gradient_accumulation_steps"] = ledger.count("batch_size") // rows
        ledger.mark("batch_size", CARRIED, "trainer.global_batch_size")
    ledger.must_be("batch_size", "micro_batch_size and gradient_accumulation_steps give the batch")
    count_sharing_devices_once(ledger, "tensor_parallel_size context_parallel_size sequence_parallel_degree")
    ledger.set_batch("micro_batch_size", 1)
    if ledger.switch("sample_packing") or pretrains(ledger):
        count_examples_in_packed_batch(ledger, "sample_packing")


def _objective(ledger: Ledger) -> None:
    if ledger.switch("process_reward_model"):
        raise UserError("A process reward model cannot be trained here. No recipe was written.")
    if ledger.switch("reward_model"):
        objectives.choose(ledger, "reward", "reward_model")
        return objectives.carry_reward(ledger)
    if not ledger.get("rl"):
        objectives.carry_sft(ledger)
        return ledger.set(
            "data.collator.loss_on", "all" if ledger.switch("train_on_inputs") else "auto", "train_on_inputs"
        )
    kind = ledger.choice("rl", _RL, "dpo")
    ledger.spelling |= {key.removeprefix("trl."): key for key in ledger.source if key.startswith("trl.")}
    betas = ("trl.beta", "rl_beta", "dpo_beta", "orpo_alpha")
    ledger.spelling["beta"] = next((key for key in betas if ledger.get(key) is not None), "rl_beta")
    ledger.defaults |= {"loss_type": "ipo"} if kind == "ipo" else {}
    if kind == "grpo":  # a sampled answer comes on top of sequence_len
        ledger.defaults["max_prompt_length"] = ledger.recipe["data.collator.max_length"]
    ledger.mark("rl", CARRIED, "trainer._target_")
    _RL[kind](ledger)
    for key in betas:
        ledger.mark(key, *((SAME, OFF) if ledger.get(key) is None else (DEAD, "another key gives beta")))
    if kind == "simpo" and ledger.number("cpo_alpha", 1):
        ledger.lack("cpo_alpha", "SimPO has no NLL term here, and Axolotl's has one unless this is 0")
    if kind == "grpo":
        ledger.notes.append(rollouts.BARE_PROMPTS)
    else:
        ledger.notes.append("A row over sequence_len is cut here, and the original dropped it.")


def _schedule(ledger: Ledger) -> None:
    if ledger.recipe.get(f"{GROUP}.schedule") == "cosine":
        ledger.carry("cosine_min_lr_ratio", f"{GROUP}.min_lr_ratio")
    if (target := f"{GROUP}.warmup_steps") not in ledger.recipe:
        return
    in_epochs = math.ceil(round((ledger.updates_in_an_epoch or 0) * ledger.number("num_train_epochs"), 9))
    total, share = ledger.recipe.get("trainer.max_steps", in_epochs), ledger.number("warmup_ratio", 0)
    if ledger.get("warmup_steps") is not None or ledger.get("warmup_ratio") == 0:
        warmup = ledger.number("warmup_steps", 0)
    elif isinstance(total, int) and total:
        total = min(total, in_epochs or total)  # Axolotl's share is of the shorter, although max_steps ends the run
        warmup = int(share * total) if share else min(int(0.03 * total), 100)
    else:
        rule = "rounds this down" if share else "has at most 100 such updates"
        return ledger.set(target, share or 0.03, comment=f"Axolotl {rule}; --rows gives its very number")
    ledger.set(target, 2 if warmup == 1 else warmup)  # as Axolotl does


def _adapter(ledger: Ledger) -> None:
    if not ledger.get("adapter"):
        ledger.mark("adapter", SAME, OFF)
        return ledger.mark("lora_* peft_*", DEAD, "there is no adapter")
    ledger.choice("adapter", ("lora", "qlora"), "lora")
    ledger.number("lora_alpha")  # Axolotl has no default for it
    modules = ledger.words("lora_target_modules")
    if ledger.switch("lora_target_linear"):
        modules = list(dict.fromkeys([*LoraConfig().modules, *modules]))
        ledger.set("model.lora.modules", modules, "lora_target_linear")
    carry_lora(ledger, "adapter", modules or ["q_proj", "v_proj"])
    ledger.must_be("lora_model_dir", "give that adapter as initialization, and leave its shape out of model.lora")


def _outputs(ledger: Ledger) -> None:
    ledger.defaults |= {f"{name}_strategy": "steps" for name in ("save", "eval") if ledger.get(f"{name}_steps")}
    ledger.defaults.setdefault("save_strategy", "epoch")
    training_arguments.carry_outputs(ledger)
    targets = {"saves_per_epoch": "trainer.checkpoint.interval"}
    if ledger.recipe.keys() & {"data.eval_dataset.path", "data.held_out"}:
        targets["evals_per_epoch"] = "trainer.eval_interval"
    for key, target in targets.items():
        if (times := ledger.number(key, 0)) > 1 and (updates := ledger.updates_in_an_epoch):
            ledger.set(target, math.ceil(updates / times), key)
        elif times:
            ledger.set(target, "epoch", key, f"in place of {times} times an epoch; --rows gives that" * (times > 1))
    if ledger.get("wandb_project") and ledger.get("wandb_mode") != "disabled":
        ledger.set("trainer.wandb.enabled", True)
        ledger.carry("wandb_project", "trainer.wandb.project")
    ledger.carry("use_tensorboard", "trainer.tensorboard")
    if ledger.get("hub_model_id"):
        push_final_model(ledger, "", private=True)
        ledger.carry("hub_model_id", "trainer.huggingface.repo_id")
