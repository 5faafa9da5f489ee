"""LLaMA-Factory's config: `TrainingArguments`, and its own keys for the method and the data."""

from horizonlm_base.errors import UserError
from tools.importing import objectives, training_arguments
from tools.importing.adapters import carry_lora
from tools.importing.common import count_examples_in_packed_batch, note_own_template
from tools.importing.dataset_info import carry_data
from tools.importing.ledger import CARRIED, DEAD, OFF, OTHERWISE, PRECISION, SAME, UNNEEDED, Ledger

_SPELLING = {
    "lora_r": "lora_rank",
    "lora_target_modules": "lora_target",
    "lora_modules_to_save": "additional_target",
    "beta": "pref_beta",
    "label_smoothing": "dpo_label_smoothing",
    "rpo_alpha": "pref_ftx",
    "desirable_weight": "kto_chosen_weight",
    "undesirable_weight": "kto_rejected_weight",
}
_BESIDE_THE_LAYERS = ("embed_tokens", "lm_head", "norm")
_PASSED_OVER = {
    (OTHERWISE, PRECISION): "pure_bf16 upcast_*",
    (SAME, "it concerns images and sound, and the rows are text"): """image_* video_* audio_* media_dir
        freeze_vision_tower freeze_multi_modal_*""",
    (SAME, "the recipe trains"): "do_train",
    (UNNEEDED, "HorizonLM shards, packs and fits memory by itself"): """flash_attn enable_liger_kernel use_unsloth*
        disable_gradient_checkpointing use_reentrant_gc low_cpu_mem_usage offload_folder ray_* resources_per_worker
        placement_strategy""",
    (UNNEEDED, "the data pipeline is our own"): """overwrite_cache preprocessing_* cache_dir data_shared_file_system
        use_fast_tokenizer""",
    (UNNEEDED, "it concerns only logging or evaluation"): """plot_loss compute_accuracy predict_with_generate
        print_param_status use_swanlab swanlab_*""",
    (UNNEEDED, "it concerns only uploads, whose token comes from your login"): "*_hub_token",
}


def translate(ledger: Ledger) -> None:
    if not ledger.switch("do_train", not ledger.has("do_eval do_predict")):
        raise UserError("Without do_train this config trains nothing, so no recipe was written. See tools.evaluate.")
    ledger.spelling, ledger.defaults = dict(_SPELLING), {"bf16": ledger.switch("pure_bf16")}
    stage = ledger.choice("stage", ("pt", "sft", "rm", "dpo", "kto"), "sft")
    ledger.set_name("run_name" if ledger.get("run_name") else "output_dir")
    ledger.set_model("model_name_or_path")
    if ledger.get("model_revision", "main") != "main":
        ledger.carry("model_revision", "initialization_revision")
    ledger.mark("model_revision", SAME, "it is the default")
    training_arguments.carry_precision(ledger)
    training_arguments.carry_order(ledger)
    ledger.set("data.collator.max_length", ledger.count("cutoff_len", 2048), "cutoff_len")
    ledger.set_batch("per_device_train_batch_size", 8)
    if stage in ("pt", "sft") and (ledger.switch("packing", stage == "pt") or ledger.switch("neat_packing")):
        count_examples_in_packed_batch(ledger, "packing neat_packing")
    _objective(ledger, stage)
    carry_data(ledger, stage)
    training_arguments.carry_optimization(ledger, default_rate=5e-5)
    _method(ledger)
    training_arguments.carry_outputs(ledger)
    ledger.must_equal("ignore_pad_token_for_loss", "padding is never trained on", True)
    ledger.mark_each(_PASSED_OVER)
    training_arguments.settle_the_rest(ledger)


def _objective(ledger: Ledger, stage: str) -> None:
    ledger.mark("stage", CARRIED, "trainer._target_")
    if stage == "pt":
        objectives.choose(ledger, "pretrain")
        ledger.set("data.collator.overlong", "split" if ledger.switch("packing", True) else "keep_start")
        ledger.mark("template", OTHERWISE, "a text ends with the tokenizer's own end token, whichever the template has")
    elif stage == "sft":
        objectives.carry_sft(ledger)
        targets = (
            "all" if ledger.switch("train_on_prompt") else "last_turn" if ledger.switch("mask_history") else "auto"
        )
        ledger.set("data.collator.loss_on", targets, "train_on_prompt mask_history")
    elif stage == "rm":
        objectives.carry_reward(ledger)
        ledger.defaults["disable_dropout"] = False  # its trainer for this stage is not TRL's
        ledger.notes.append("A pair over cutoff_len is dropped here, and the original cut it.")
    else:
        _preferences(ledger, stage)
    if ledger.get("template") and stage != "pt":
        note_own_template(ledger, str(ledger.get("template")), "template")
    if not ledger.switch("enable_thinking", True) and stage != "pt":
        ledger.set("data.collator.template_arguments.enable_thinking", False, "enable_thinking")
    ledger.mark("enable_thinking", SAME, OFF)
    ledger.must_be("default_system", "give the rows a system column")
    others = "pref_* dpo_label_smoothing kto_chosen_weight kto_rejected_weight simpo_gamma ppo_*"
    ledger.mark(others, DEAD, "it belongs to another stage or loss")


def _preferences(ledger: Ledger, stage: str) -> None:
    loss = (
        "kto" if stage == "kto" else ledger.choice("pref_loss", ("sigmoid", "hinge", "ipo", "orpo", "simpo"), "sigmoid")
    )
    if loss in ("orpo", "simpo"):
        ledger.mark("pref_loss", CARRIED, "trainer._target_")
        (objectives.carry_orpo if loss == "orpo" else objectives.carry_simpo)(ledger)
    else:
        ledger.spelling |= {"loss_type": "pref_loss"} if stage == "dpo" else {}
        (objectives.carry_dpo if stage == "dpo" else objectives.carry_kto)(ledger)
        ledger.carry("ref_model", "trainer.ref_model")
    ledger.must_be("pref_ftx pref_bco_weight", "this loss takes no further term")


def _method(ledger: Ledger) -> None:
    method = ledger.choice("finetuning_type", ("lora", "freeze", "full"), "lora")
    ledger.must_be("adapter_name_or_path", "give that adapter as initialization, and leave its shape out of model.lora")
    if method == "lora":
        ledger.defaults |= {"lora_r": 8, "lora_alpha": 2 * ledger.count("lora_rank", 8)}
        carry_lora(ledger, "finetuning_type create_new_adapter", ledger.words("lora_target", "all"))
    elif method == "freeze":
        _freeze(ledger)
    ledger.mark("finetuning_type", SAME, "all parameters are trained by default")
    others = "freeze_trainable_* freeze_extra_modules" + " lora_* additional_target" * (method != "lora")
    ledger.mark(others, DEAD, "it belongs to another finetuning_type")


def _freeze(ledger: Ledger) -> None:
    layers = ledger.number("freeze_trainable_layers", 2)
    which = "interleaved" if ledger.switch("use_llama_pro") else "last" if layers > 0 else "first"
    keys = "finetuning_type freeze_trainable_layers use_llama_pro"
    ledger.set("trainer.trained_layers", {"which": which, "count": abs(layers)}, keys)
    extra = ledger.words("freeze_extra_modules")
    if frozen := [module for module in _BESIDE_THE_LAYERS if module not in extra]:
        ledger.set("trainer.frozen", [f"^({'|'.join(frozen)})/"])
    if set(extra) <= set(_BESIDE_THE_LAYERS):
        ledger.mark("freeze_extra_modules", CARRIED, "trainer.frozen")
    ledger.must_be("freeze_trainable_modules freeze_extra_modules", "write it as patterns in trainer.frozen", "all")
