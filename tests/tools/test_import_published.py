"""Settings that published configs have. Where one depends on the model, PEFT or the tokenizer gives the answer."""

import json
import math
import re
from pathlib import Path

import pytest
import yaml

import horizonlm
import tools.import_config
import tools.preview
import trainers.run
from configs.loading import load_config
from models.architecture import resolve_architecture
from models.hf.names import list_file_tensors, list_tensors
from tests.support import tiny
from tests.support.gguf_models import CONFIGS, write_model
from tests.support.runs import call, export, read_tensors
from trainers.step.optimizer import GroupedOptimizer, resolve_schedule
from trainers.step.selection import select_trainable

AXOLOTL = {"base_model": "a/b", "datasets": [{"path": "c/d"}], "learning_rate": 1e-4}
LORA = AXOLOTL | {"adapter": "lora", "lora_r": 4, "lora_alpha": 8}
TRL = {"model_name_or_path": "a/b", "learning_rate": 1e-5}
FACTORY = {"model_name_or_path": "a/b", "dataset": "c/d", "dataset_dir": "ONLINE", "finetuning_type": "lora"}
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<|im_end|>{% endfor %}{{ 'a:' * add_generation_prompt }}"
)


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_import(source, *options):
    Path("theirs.yaml").write_text(yaml.safe_dump(source, sort_keys=False))
    return call(tools.import_config.main, ["theirs.yaml", "--out", "ours.yaml", "--devices", 1, *options])


def imported(source, *options, fill=()):
    run_import(source, *options).succeeded()
    return load_config(["recipe=ours.yaml", *fill])


def previewed(*overrides):
    out = call(tools.preview.main, ["recipe=ours.yaml", *overrides, "--json"]).succeeded().out
    return [json.loads(line) for line in out.splitlines() if '"input_ids"' in line]


def selection_of(config):
    architecture = resolve_architecture(config.model, horizonlm.open_model(config.initialization).architecture)
    architecture = architecture.with_adapters(config.model.lora)
    return architecture, select_trainable(architecture, config.trainer.frozen)


def trained_tensors(config):
    architecture, selection = selection_of(config)
    tensors = list_tensors(architecture, selection.layers)
    return {each.name for each in tensors if each.layer in selection.trained_layers.get(each.path, [None])}


@pytest.mark.peer
@pytest.mark.parametrize(
    ("family", "theirs"),
    [
        ("llama3", {"target_modules": r"model.layers.[\d]+.(mlp|cross_attn|self_attn).(up|down|q|v)_proj"}),
        ("llama3", {"target_modules": r".*\.1\.self_attn\.(q|k)_proj|.*\.mlp\.gate_proj"}),
        ("llama3", {"target_modules": ["self_attn.o_proj", "up_proj", "c_attn"], "layers_to_transform": [0]}),
        ("qwen3_5", {"target_modules": ["q_proj", "o_proj", "down_proj"]}),
    ],
)
def test_the_adapters_that_are_trained_are_those_of_peft(family, theirs, tmp_path):
    import peft
    import transformers

    folder = write_model(tmp_path / "model", CONFIGS[family])
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    parameters = peft.inject_adapter_in_model(peft.LoraConfig(**theirs), model).named_parameters()
    expected = {name.replace(".default", "") for name, parameter in parameters if parameter.requires_grad}
    keys = {"lora_target_modules": theirs["target_modules"], "base_model": str(folder)}
    keys["peft_layers_to_transform"] = theirs.get("layers_to_transform")
    assert trained_tensors(imported(LORA | keys)) == expected


@pytest.mark.peer
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "theirs",
    [
        {"modules_to_save": ["lm_head", "input_layernorm", "layers.1.self_attn"], "use_dora": False},
        {"modules_to_save": ["embed_tokens", "norm"], "use_dora": True},
        {"modules_to_save": ["lm_head", "up_proj"], "ensure_weight_tying": True},
    ],
)
def test_the_whole_modules_that_are_trained_are_those_of_peft(theirs, tmp_path):
    import peft
    import transformers

    folder, targets = write_model(tmp_path / "model", CONFIGS["llama3"] | {"tie_word_embeddings": True}), ["q_proj"]
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    parameters = peft.inject_adapter_in_model(
        peft.LoraConfig(target_modules=targets, **theirs), model
    ).named_parameters()
    wrappers = r"\.(modules_to_save|default)|_vector.*"
    expected = {re.sub(wrappers, "", name) for name, parameter in parameters if parameter.requires_grad}
    keys = {("lora_" if key == "modules_to_save" else "peft_") + key: value for key, value in theirs.items()}
    assert (
        trained_tensors(imported(LORA | keys | {"lora_target_modules": targets, "base_model": str(folder)})) == expected
    )


def test_dora_is_carried_over_and_its_magnitudes_get_the_rate_of_lora_plus(tiny_model):
    for theirs in (TRL | {"use_peft": True}, FACTORY):
        config = imported(theirs | {"use_dora": True}, "--overwrite", fill=["data.dataset.path=a"])
        assert config.model.lora.dora
    theirs = {"base_model": str(tiny_model), "peft_use_dora": True, "loraplus_lr_ratio": 16}
    groups = groups_of_paths(imported(LORA | theirs, "--overwrite"))
    rates = {(path.rpartition("/")[2], each.lr) for path, each in groups.items()}
    assert rates == {("lora_a", 1e-4), ("lora_b", 16e-4), ("lora_magnitude", 16e-4)}


def projection_of(name):
    """PEFT has one adapter for all experts, where we have several."""
    name = re.sub(r"\.(lora_.*|weight)", "", name).replace("block_sparse_moe", "mlp")
    return re.sub(r"(?<=\.experts)\b.*", "", name).removeprefix("base_model.model.")


def adapted_projections(config):
    layers = selection_of(config)[1].trained_layers
    return {
        projection_of(tensor.name)
        for tensor in list_file_tensors(horizonlm.open_model(config.initialization).architecture)
        if any(part.layer in layers.get(part.path.replace("kernel", "lora_a"), ()) for part in tensor.parts)
    }


@pytest.mark.peer
@pytest.mark.parametrize(
    ("family", "how", "lacking"),
    [
        ("qwen3_5_moe", "linear names", "in_proj_a, in_proj_b, in_proj_z, shared_expert_gate"),
        ("qwen3_5_moe", "projections", ""),
        ("qwen3_moe", "linear names", ""),
        ("qwen3_moe", "all-linear", "gate"),
        *(
            pytest.param(*case, marks=pytest.mark.long)
            for case in (
                ("qwen3_5", "all-linear", "in_proj_a, in_proj_b, in_proj_z"),
                ("qwen3_5_moe", "all-linear", "in_proj_a, in_proj_b, in_proj_z, shared_expert_gate"),
                ("gemma4", "all-linear", "per_layer_input_gate, per_layer_model_projection, per_layer_projection"),
                ("mixtral", "all-linear", "gate"),
                ("mixtral", "linear names", ""),
                ("qwen3_moe", "projections", ""),
                ("phi3_long", "linear names", ""),
                ("gpt_oss", "all-linear", ""),
                ("qwen3_next", "linear names", "in_proj_ba, in_proj_qkvz, shared_expert_gate"),
                ("qwen3_next", "all-linear", "gate, in_proj_ba, in_proj_qkvz, shared_expert_gate"),
                ("gemma4_moe", "all-linear", "proj"),
            )
        ),
    ],
)
def test_all_linear_layers_are_those_of_peft_or_the_import_names_the_rest(family, how, lacking, tmp_path):
    import peft
    import torch
    import transformers

    folder = write_model(tmp_path / "model", CONFIGS[family])
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    linear = {name.split(".")[-1] for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)}
    named = {"all-linear": "all-linear", "projections": ["gate_proj", "up_proj", "down_proj"]}.get(how)
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=named or linear - {"lm_head"}))
    expected = {projection_of(name) for name, each in adapted.named_parameters() if each.requires_grad}
    theirs = LORA | {"base_model": str(folder), "lora_target_modules": named, "lora_target_linear": not named}
    if lacking:
        assert (
            f"no adapter goes on {lacking} here" in run_import(theirs).failed_with("does not support lora_target").out
        )
    ours = adapted_projections(imported(theirs, *["--accept-unsupported"] * bool(lacking)))
    partly = {name for name in ours if name.endswith("in_proj_qkvz")}  # All its parts but z get an adapter.
    assert ours - partly == {name for name in expected if name.split(".")[-1] not in lacking.split(", ")}


def test_all_linear_layers_are_checked_in_every_format_or_said_to_be_unchecked(tmp_path):
    folder = str(write_model(tmp_path / "model", CONFIGS["qwen3_5"]))
    for theirs, key in (
        (FACTORY, "lora_target"),
        (TRL | {"use_peft": True, "lora_target_modules": "all-linear"}, "lora_target_modules"),
    ):
        run_import(theirs | {"model_name_or_path": folder}, "--overwrite").failed_with(f"does not support {key}, so")
        run_import(theirs, "--overwrite").succeeded()
        assert "# All linear layers are taken to be Llama's seven" in Path("ours.yaml").read_text()


def test_adapters_on_fused_experts_leave_the_shared_expert_alone(tmp_path):
    folder = write_model(tmp_path / "model", CONFIGS["qwen3_5_moe"])
    config = imported(LORA | {"base_model": str(folder), "lora_target_parameters": ["mlp.experts.gate_up_proj"]})
    modules = {re.sub(r"\d+\.|\.lora_.*", "", name) for name in trained_tensors(config)}
    assert modules == {"model.layers.mlp.experts.gate_proj", "model.layers.mlp.experts.up_proj"}


def test_without_the_model_a_regex_must_cover_whole_projections():
    whole = r"model.language_model.layers.[\d]{1,3}.(mlp|self_attn).(up|q)_proj"
    assert imported(LORA | {"lora_target_modules": whole}).model.lora.modules == ["q_proj", "up_proj"]
    theirs = TRL | {"use_peft": True, "lora_target_modules": [whole]}
    assert imported(theirs, "--overwrite", fill=["data.dataset.path=a"]).model.lora.modules == ["q_proj", "up_proj"]
    for pattern, cause in (
        (r".*\.(3|7)\..*q_proj", "does not support lora_target_modules"),
        (".*(q_proj|lm_head)", "does not support lora_target_modules"),
        ("(q_proj", "no usable regular expression"),
    ):
        run_import(LORA | {"lora_target_modules": pattern}, "--overwrite").failed_with(cause)


def test_unfrozen_parameters_are_the_trained_ones(tiny_model):
    theirs = AXOLOTL | {"base_model": str(tiny_model), "unfrozen_parameters": ["^model.norm", "model.layers.1.mlp"]}
    expected = {"model.norm.weight", *(f"model.layers.1.mlp.{name}_proj.weight" for name in ("gate", "up", "down"))}
    assert trained_tensors(imported(theirs)) == expected


def test_tokens_that_the_tokenizer_has_change_nothing(tiny_model):
    theirs = AXOLOTL | {"base_model": str(tiny_model), "eot_tokens": ["<|im_end|>"], "tokens": ["<|im_start|>"]}
    special = {"eos_token": "<|endoftext|>", "additional_special_tokens": ["<|im_end|>"]}
    assert imported(theirs | {"special_tokens": special}).data.collator.end_of_turn == "<|im_end|>"
    for changes, key in (
        ({"tokens": ["<|im_start|>", "<new>"]}, "tokens"),
        ({"special_tokens": {"bos_token": "<s>"}}, "special_tokens.bos_token"),
    ):
        run_import(theirs | changes, "--overwrite").failed_with(f"does not support {key}, so")


def test_the_embedding_is_padded_only_if_it_is_too_small(tmp_path):
    for rows, expected in ((270, 288), (300, None)):
        folder = write_model(tmp_path / str(rows), CONFIGS["linear"] | {"vocab_size": rows})
        theirs = AXOLOTL | {"base_model": str(folder), "resize_token_embeddings_to_32x": True}
        model = imported(theirs, "--overwrite").model
        assert (model.vocab_size, model.extend_vocabulary) == (expected, bool(expected))


@pytest.mark.parametrize("family", ["llama3", "qwen3_5"])
def test_fresh_weights_have_the_models_shape_and_tokenizer(family, tmp_path):
    folder = str(write_model(tmp_path / "model", CONFIGS[family]))
    config = imported(AXOLOTL | {"base_model": folder, "reinit_weights": True})
    assert (config.initialization, config.data.collator.tokenizer_url) == (None, folder)
    assert resolve_architecture(config.model) == horizonlm.open_model(folder).architecture


@pytest.mark.long
def test_an_import_with_single_layers_and_two_rates_trains(tiny_model):
    rows = tiny.write_rows(Path("rows.jsonl"), [{"prompt": f"q{n}", "completion": "r"} for n in range(4)])
    theirs = {"base_model": str(tiny_model), "datasets": [{"path": str(rows)}], "loraplus_lr_ratio": 4}
    imported(LORA | theirs | {"lora_target_modules": r".*\.1\..*q_proj", "warmup_steps": 0, "sequence_len": 64})
    call(trainers.run.main, ["recipe=ours.yaml", "trainer.run_dir=run", "model.compute_dtype=float32"]).succeeded()
    export("run", Path("merged").absolute(), "--dtype", "float32").succeeded()
    before, after = read_tensors(tiny_model), read_tensors(Path("merged"))
    assert [name for name in before if (before[name] != after[name]).any()] == [
        "model.layers.1.self_attn.q_proj.weight"
    ]


def test_rslora_and_the_rates_of_lora_plus_and_of_the_embedding():
    theirs = {"peft_use_rslora": True, "loraplus_lr_ratio": 16, "warmup_steps": 5, "embedding_lr": 1e-5}
    config = imported(LORA | theirs | {"lora_target_linear": True, "lora_modules_to_save": ["lm_head"]})
    groups = config.trainer.groups
    assert config.model.lora.alpha / 4 == 8 / 4**0.5
    assert {name: each.lr for name, each in groups.items()} == {"slow": 1e-4, "lora_b": 16e-4, "embeddings": 1e-5}
    assert {(each.schedule, each.warmup_steps, each.initial_lr) for each in groups.values()} == {("cosine", 5, 0)}


def groups_of_paths(config):
    architecture, selection = selection_of(config)
    optimizer = GroupedOptimizer(
        config.trainer.groups, {path: architecture.parameters[path] for path in selection.layers}
    )
    return {path: config.trainer.groups[name] for name, paths in optimizer.members.items() for path in paths}


def rate_groups(*groups):
    return {"lr_groups": [{"name": f"g{n}", "modules": modules, "lr": lr} for n, (modules, lr) in enumerate(groups)]}


def test_lr_groups_take_the_first_match_and_leave_out_norms_biases_and_embeddings(tmp_path):
    theirs = AXOLOTL | {"base_model": str(write_model(tmp_path / "model", CONFIGS["qwen2"])), "weight_decay": 0.1}
    groups = groups_of_paths(imported(theirs | rate_groups((["q_proj", "embed", "norm"], 1e-6), (["self_attn"], 3e-5))))
    assert {path: each.lr for path, each in groups.items() if each.lr != 1e-4} == {
        "layers/self_attn/q_proj/kernel": 1e-6,
        **{f"layers/self_attn/{name}_proj/kernel": 3e-5 for name in "kvo"},
    }
    decayed = {path for path, each in groups.items() if not re.search(each.no_weight_decay, path)}
    assert decayed == {path for path in groups if path.endswith("_proj/kernel")}
    one_layer = run_import(theirs | rate_groups((["layers.1.mlp"], 1e-6)), "--overwrite")
    assert "same rate in all layers" in one_layer.failed_with("does not support lr_groups.0.").out
    run_import(AXOLOTL | rate_groups((["mlp"], 1e-6)), "--overwrite").failed_with("does not support lr_groups, so")


def test_weight_decay_skips_the_bias_of_gated_deltanet(tmp_path):
    groups = groups_of_paths(
        imported(AXOLOTL | {"base_model": str(write_model(tmp_path / "model", CONFIGS["qwen3_5"]))})
    )
    decayed = {path for path, each in groups.items() if not re.search(each.no_weight_decay, path)}
    assert {path.split("/")[-1] for path in decayed} == {"embedding", "kernel", "A_log"}


def test_lr_groups_may_share_out_all_adapters(tiny_model):
    theirs = LORA | {"base_model": str(tiny_model), "lora_target_modules": ["q_proj"], "peft_layers_to_transform": [1]}
    groups = groups_of_paths(
        imported(theirs | rate_groups((["mlp"], 1), (["1.self_attn.q_proj.lora_A"], 1e-6), (["q_"], 2e-6)))
    )
    rates = {"layers/self_attn/q_proj/lora_a": 1e-6, "layers/self_attn/q_proj/lora_b": 2e-6}
    assert {path: each.lr for path, each in groups.items()} == rates


def test_a_cosine_may_reach_its_floor_early():
    theirs = AXOLOTL | {
        "max_steps": 50,
        "warmup_steps": 4,
        "cosine_min_lr_ratio": 0.1,
        "cosine_constant_lr_ratio": 0.75,
    }
    schedule = resolve_schedule("slow", imported(theirs).trainer.groups["slow"], 50)
    expected = [n / 4 if n < 4 else 0.1 + 0.45 * (1 + math.cos(math.pi * (min(n, 37) - 4) / 33)) for n in range(50)]
    assert [schedule(n) / 1e-4 for n in range(50)] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("theirs", "reason"),
    [
        (AXOLOTL | {"optimizer": "muon"}, "optax.contrib.muon weighs"),
        (FACTORY | {"use_muon": True}, "optax.contrib.muon weighs"),
        (AXOLOTL | {"lisa_n_layers": 2, "lisa_step_interval": 9}, "lacks LISA) lisa_n_layers, lisa_step_interval"),
        (AXOLOTL | {"relora_steps": 150}, "lacks ReLoRA) relora_steps"),
        (FACTORY | {"use_galore": True, "galore_rank": 4}, "lacks GaLore) use_galore, galore_rank"),
    ],
)
def test_a_method_that_we_lack_is_named(theirs, reason):
    assert reason in run_import(theirs).failed_with("does not support").out


def test_the_settings_of_a_method_that_is_off_change_nothing():
    assert (
        "(GaLore is off) galore_rank" in run_import(FACTORY | {"use_galore": False, "galore_rank": 4}).succeeded().out
    )


def test_system_messages_are_dropped_if_all_data_sets_drop_them(tiny_model):
    chat = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "r"}]
    rows = [
        {"messages": [{"role": "system", "content": "rules"}, *chat]},
        {"messages": chat, "system": "rules"},
        {"messages": chat},
    ]
    source = {"path": str(tiny.write_rows(Path("rows.jsonl"), rows)), "type": "chat_template"}
    dropping = source | {"drop_system_message": True}
    theirs = AXOLOTL | {"base_model": str(tiny_model), "chat_template_jinja": TEMPLATE}
    run_import(theirs | {"datasets": [dropping, source]}).failed_with("does not support datasets.0.drop_system_message")
    imported(theirs | {"datasets": [dropping]})
    assert [bytes(token for token in each["input_ids"] if token < 256) for each in previewed()] == [b"u:qa:r"] * 3


def test_early_stopping_is_carried_and_the_best_step_is_offered():
    theirs = AXOLOTL | {"val_set_size": 0.1, "save_steps": 20, "eval_steps": 10, "early_stopping_patience": 3}
    assert imported(theirs).trainer.early_stopping_patience == 3
    assert "# trainer.checkpoint.keep_best: 1" in Path("ours.yaml").read_text()
    run_import(theirs | {"metric_for_best_model": "f1"}, "--overwrite").failed_with("early_stopping_patience")


@pytest.mark.parametrize("objective", ["dpo", "kto"])
def test_a_pair_is_cut_where_trl_cuts_it(objective, tiny_model):
    rows = [{"prompt": "p" * length, "chosen": "abcdef", "rejected": "uv"} for length in (2, 6, 10)]
    theirs = {"model_name_or_path": str(tiny_model), "dataset_name": str(tiny.write_rows(Path("rows.jsonl"), rows))}
    imported(theirs | {"max_length": 10, "truncation_mode": "keep_start"}, "--objective", objective)
    examples = previewed("data.collator.chat_template=none", "data.shuffle=false")
    texts = [bytes(token if token < 256 else ord(".") for token in each["input_ids"]) for each in examples]
    assert texts == [b"ppabcdef.uv.", b"ppppppabcduv."]


@pytest.mark.parametrize(
    ("keys", "keeps_prompt"),
    [({}, True), ({"max_prompt_length": 9}, False), ({"truncation_mode": "keep_end"}, False)],
)
def test_trl_kept_a_pairs_end_while_it_had_a_limit_for_prompts(keys, keeps_prompt):
    config = imported(TRL | {"dataset_name": "c/d", "loss_type": "ipo"} | keys)
    assert config.data.collator.keep_prompt == keeps_prompt


def test_cpo_is_dpo_without_a_reference_or_else_simpo():
    theirs = TRL | {"dataset_name": "c/d", "cpo_alpha": 0.5, "loss_type": "hinge"}
    trainer = imported(theirs).trainer
    assert (trainer.reference_free, trainer.rpo_alpha, trainer.loss_type) == (True, 0.5, "hinge")
    simpo = theirs | {"loss_type": "simpo", "simpo_gamma": 0.7}
    run_import(simpo, "--overwrite").failed_with("does not support cpo_alpha, so")
    assert imported(simpo | {"cpo_alpha": 0, "label_smoothing": 0}, "--overwrite").trainer.simpo_gamma == 0.7


def test_a_template_in_the_config_is_written_beside_the_recipe(tiny_model):
    rows = tiny.write_rows(Path("rows.jsonl"), [{"prompt": "q", "completion": "r"}])
    theirs = AXOLOTL | {"base_model": str(tiny_model), "datasets": [{"path": str(rows)}]}
    theirs |= {"chat_template": "jinja", "chat_template_jinja": TEMPLATE}
    Path("ours.jinja").write_text("mine")
    run_import(theirs, "--overwrite").failed_with("ours.jinja", "did not write")
    Path("ours.jinja").unlink()
    imported(theirs)
    imported(theirs, "--overwrite")
    assert bytes(token for token in previewed()[0]["input_ids"] if token < 256) == b"u:qa:r"


def test_an_open_r1_recipe_has_its_prompt_and_its_rewards(tiny_model):
    rows = tiny.write_rows(Path("rows.jsonl"), [{"task": "1+1?", "solution": "2"}])
    theirs = {"model_name_or_path": str(tiny_model), "dataset_name": str(rows), "dataset_prompt_column": "task"}
    theirs |= {"system_prompt": 'Say "why".\n', "chat_template": TEMPLATE, "num_generations": 2, "num_processes": 1}
    theirs |= {"reward_funcs": ["accuracy", "format", "tag_count"], "reward_weights": [1, 0.5, 2]}
    trainer = imported(theirs | {"max_completion_length": 8}).trainer
    assert bytes(token for token in previewed()[0]["input_ids"] if token < 256) == b's:Say "why".\nu:1+1?a:'
    assert (trainer.rewards[0].name, trainer.reward_weights[0]) == ("math", 1)
    right, twice = "<think>\nhm\n</think>\n<answer>\n2\n</answer>", "<think>\n<think>\n.\n</answer>"
    for answer, expected in ((right, 0.5 + 2), (twice, 2 / 4), ("2", 0)):
        matches = [bool(re.search(each.pattern, answer)) for each in trainer.rewards[1:]]
        assert sum(map(float.__mul__, trainer.reward_weights[1:], matches)) == expected


@pytest.mark.parametrize(
    "theirs",
    [
        {"datasets": [{"path": "c/d", "name": "en", "split": "a"}, {"path": "e/f"}], "test_split_size": 100},
        {
            "dataset_mixture": {
                "datasets": [{"id": "c/d", "config": "en", "split": "a", "weight": 1.0}, {"id": "e/f"}],
                "test_split_size": 100,
                "seed": 0,
            }
        },
    ],
)
def test_the_mixtures_of_trls_scripts_and_of_the_handbook(theirs):
    data = imported(TRL | theirs, fill=["data.mixture.d.weight=3", "data.mixture.f.weight=1"]).data
    sources = [(each.path, each.name, each.split) for each in data.mixture.values()]
    assert (sources, data.held_out) == ([("c/d", "en", "a"), ("e/f", None, "train")], 100)


def test_the_columns_that_a_mixture_keeps_tell_what_trl_trained_on():
    data = imported(TRL | {"datasets": [{"path": "c/d", "columns": ["messages", "tools"]}]}).data
    assert data.collator.loss_on == "all"
    assert {"system", "tools"} & set(data.dataset.ignore_columns) == {"system"}


def test_the_handbooks_older_mixer():
    theirs = {"dataset_mixer": {"c/d-v1.0": 0.25}, "dataset_splits": ["train_sft", "test_sft"], "do_eval": True}
    theirs |= {"max_seq_length": 2048, "preprocessing_num_workers": 12, "chat_template": TEMPLATE + "{# system #}"}
    config = imported(TRL | theirs, "--example-tokens", 512)
    data = config.data
    assert (data.dataset.path, data.dataset.split, data.eval_dataset.split) == (
        "c/d-v1.0",
        "train_sft[:25%]",
        "test_sft",
    )
    assert (config.trainer.global_batch_size, data.collator.loss_on) == (8 * 4, "all")
    assert '{"role": "system", "content": ""}' in Path(data.collator.chat_template).read_text()
