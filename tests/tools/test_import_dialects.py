"""Axolotl, LLaMA-Factory and TRL's further objectives. The expected values follow from those trainers' defaults."""

import importlib
import json
import math

import pytest
import yaml

import tools.import_config
import tools.preview
import trainers.run
from configs.loading import load_config
from tests.support import pairs, tiny
from tests.support.runs import SHARED, TinyRun, call

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
AXOLOTL = {"base_model": "a/b", "datasets": [{"path": "c/d", "type": "chat_template"}], "learning_rate": "2e-4"}
LORA = {"adapter": "lora", "lora_r": 4, "lora_alpha": 8}
FACTORY = {"model_name_or_path": "a/b", "dataset": "tickets", "template": "qwen", "do_train": True}
TRL = {"model_name_or_path": "a/b", "dataset_name": "c/d"}
TICKETS = [{"instruction": f"ticket {n}", "input": "", "output": "closed"} for n in range(30)]


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_import(source, *options, devices=2):
    with open("theirs.yaml", "w") as file:
        file.write(source if isinstance(source, str) else yaml.safe_dump(source))
    arguments = ["theirs.yaml", "--out", "ours.yaml", "--overwrite", "--devices", devices, *options]
    return call(tools.import_config.main, arguments)


def imported(source, *options, devices=2, fill=()):
    run_import(source, *options, devices=devices).succeeded()
    return load_config(["recipe=ours.yaml", *fill])


def write_info(tmp_path, **entries):
    (tmp_path / "data").mkdir(exist_ok=True)
    (tmp_path / "data" / "dataset_info.json").write_text(json.dumps(entries))


def train(tiny_model, tmp_path, *overrides):
    here = f"initialization={tiny_model}", "trainer.run_dir=run", "model.compute_dtype=float32"
    call(trainers.run.main, ["recipe=ours.yaml", *here, *overrides]).succeeded()
    return TinyRun(tmp_path / "run", None, None)


@pytest.mark.skipif(not (SHARED / "faults").exists(), reason="the shared files are not here")
@pytest.mark.parametrize(("file", "warmup"), [("axolotl.yaml", 5), ("llamafactory.yaml", 1)])
def test_the_shared_configs_train_as_they_mean(file, warmup, tiny_model, tmp_path):
    tiny.write_rows(tmp_path / "tickets.jsonl", TICKETS * 2)
    write_info(tmp_path, tickets={"file_name": "../tickets.jsonl"})
    config = imported((SHARED / "faults" / file).read_text(), devices=1)
    assert (config.trainer.global_batch_size, config.data.collator.max_length) == (12, 640)
    assert (config.model.lora.rank, config.model.lora.alpha, config.model.lora.modules) == (4, 8, PROJECTIONS)
    # 60 rows in batches of 12, twice, under transformers' cosine.
    rates = [
        n / warmup if n < warmup else (1 + math.cos(math.pi * (n - warmup) / (10 - warmup))) / 2 for n in range(10)
    ]
    run = train(tiny_model, tmp_path)
    assert run.column("lr") == pytest.approx([3e-4 * rate for rate in rates])


def test_axolotls_defaults():
    config = imported(AXOLOTL, "--rows", 20_000)
    trainer, group = config.trainer, config.trainer.groups["slow"]
    assert (trainer.global_batch_size, trainer.epochs, config.model.lora) == (2, 1, None)
    assert (config.data.collator.max_length, config.data.collator.overlong) == (512, "drop")
    assert (group.lr, group.schedule, group.warmup_steps, group.weight_decay) == (2e-4, "cosine", 100, 0)
    assert (trainer.checkpoint.interval, group.initial_lr, trainer.max_grad_norm) == ("epoch", 0, 1)


@pytest.mark.parametrize(
    ("keys", "warmup"),
    [({}, 2), ({"warmup_ratio": 0.1}, 5), ({"warmup_steps": 1}, 2), ({"warmup_steps": 0}, 0), ({"warmup_ratio": 0}, 0)],
)
def test_axolotl_rounds_its_warm_up_down_and_never_has_one_of_one_update(keys, warmup):
    assert imported(AXOLOTL | keys, "--rows", 118).trainer.groups["slow"].warmup_steps == warmup  # of 59 updates


@pytest.mark.parametrize(
    ("theirs", "dropout", "codec"),
    [
        (AXOLOTL | LORA | {"adapter": "qlora", "load_in_4bit": True}, 0.05, "nf4"),
        (TRL | {"use_peft": True, "load_in_8bit": True, "packing": False}, 0.05, "int8"),
        (TRL | {"use_peft": True, "loss_type": "ipo"}, 0, None),
        (TRL | {"use_peft": True, "loss_type": "ipo", "disable_dropout": False}, 0.05, None),
    ],
)
def test_dropout_is_carried_where_it_was_on_and_so_is_a_quantised_base(theirs, dropout, codec):
    model = imported(theirs | {"lora_dropout": 0.05}).model
    assert (model.lora.dropout, model.quantize) == (dropout, codec)


def test_an_axolotl_config_with_the_keys_of_its_examples():
    source = {"path": "c/d", "type": "chat_template", "split": "train[:20%]", "field_messages": "talk"}
    source["message_property_mappings"] = {"role": "from", "content": "value"}
    usual = yaml.safe_load("""{
        plugins: [axolotl.integrations.liger.LigerPlugin], liger_rope: true, model_type: LlamaForCausalLM,
        chat_template: llama3, val_set_size: 0.05, dataset_prepared_path: prepared, output_dir: ./out/bot,
        sequence_len: 1000, sample_packing: true, eval_sample_packing: true, pad_to_sequence_len: true,
        lora_target_modules: [q_proj, up_proj], lora_modules_to_save: [embed_tokens, lm_head], lora_model_dir: ,
        lora_mlp_kernel: true, wandb_project: bots, wandb_watch: , gradient_accumulation_steps: 3, micro_batch_size: 2,
        num_epochs: 4, optimizer: paged_adamw_8bit, cosine_min_lr_ratio: 0.1, bf16: auto, tf32: false,
        gradient_checkpointing: offload, flash_attention: true, loss_watchdog_threshold: 5, evals_per_epoch: 4,
        saves_per_epoch: 1, special_tokens: {pad_token: <pad>, eos_token: <end>}, hub_model_id: me/bot}""")
    theirs = AXOLOTL | LORA | usual | {"datasets": [source]}
    assert "global_batch_size: the examples in 12 packed sequences of 1000 tokens" in run_import(theirs).succeeded().out
    config = imported(theirs, "--example-tokens", 250, "--rows", 4800)
    trainer, data, lora = config.trainer, config.data, config.model.lora
    assert (config.name, trainer.global_batch_size, trainer.epochs, trainer.eval_interval) == ("bot", 48, 4, 25)
    assert (data.dataset.split, data.dataset.columns, data.held_out) == ("train[:20%]", {"messages": "talk"}, 0.05)
    assert (lora.modules, lora.also_train) == (["q_proj", "up_proj"], ["^(embed_tokens|lm_head)/"])
    assert (data.collator.end_of_turn, trainer.groups["slow"].min_lr_ratio) == ("<end>", 0.1)


@pytest.mark.parametrize(
    ("keys", "batch"), [({"batch_size": 8, "micro_batch_size": 2}, 32), ({"context_parallel_size": 2}, 2)]
)
def test_axolotls_other_ways_to_a_batch(keys, batch):
    assert imported(AXOLOTL | keys, devices=4).trainer.global_batch_size == batch


def test_axolotls_own_format_joins_two_columns(tmp_path, tiny_model):
    tiny.write_rows(tmp_path / "rows.jsonl", [{"q": "ab", "a": "c"}])
    own = {"field_instruction": "q", "field_output": "a", "format": "{instruction}", "system_prompt": ""}
    imported(AXOLOTL | {"datasets": [{"path": "rows.jsonl", "type": own}]})
    out = call(tools.preview.main, ["recipe=ours.yaml", f"initialization={tiny_model}", "--json"]).succeeded().out
    example = json.loads(out.splitlines()[0])
    assert (example["input_ids"][:-1], example["weights"]) == (list(b"abc"), [0, 0, 1, 1])


def test_axolotls_pretraining_streams():
    theirs = {"base_model": "a/b", "learning_rate": 1e-4, "max_steps": 1000, "sequence_len": 1000}
    config = imported(
        theirs | {"pretraining_dataset": [{"path": "c/d", "text_column": "body"}]}, "--example-tokens", 100
    )
    assert (config.trainer.target.rpartition(".")[2], config.trainer.global_batch_size) == ("PretrainTrainer", 20)
    assert (config.data.dataset.streaming, config.data.dataset.columns) == (True, {"text": "body"})


def test_sources_that_are_joined_give_each_row_once(tiny_model, tmp_path):
    tiny.write_rows(tmp_path / "few.jsonl", [{"q": f"why {n}", "a": "so"} for n in range(6)])
    tiny.write_rows(tmp_path / "many.jsonl", TICKETS)
    entries = {"v1.0": {"file_name": "../few.jsonl", "columns": {"prompt": "q", "response": "a"}}}
    write_info(tmp_path, tickets={"file_name": "../many.jsonl"}, **entries)
    theirs = {"dataset": "v1.0, tickets", "max_samples": 18, "num_train_epochs": 1, "cutoff_len": 96}
    config = imported(FACTORY | theirs | {"per_device_train_batch_size": 4})
    assert {name: each.weight for name, each in config.data.mixture.items()} == {"v1_0": 6, "tickets": 18}
    assert train(tiny_model, tmp_path).column("step") == [1, 2, 3]

    out = run_import(AXOLOTL | {"datasets": [{"path": "few.jsonl"}, {"path": "c/far"}]}).succeeded().out
    assert "Still to fill in:\n  data.mixture.far.weight: its number of rows" in out


def test_llama_factorys_defaults():
    config = imported(FACTORY, fill=["data.dataset.path=rows.jsonl"])
    trainer, group, lora = config.trainer, config.trainer.groups["slow"], config.model.lora
    assert (trainer.global_batch_size, trainer.epochs, config.data.collator.max_length) == (16, 3, 2048)
    assert (group.lr, group.schedule, group.warmup_steps, config.model.compute_dtype) == (5e-5, "linear", 0, "float32")
    assert (lora.rank, lora.alpha, lora.modules) == (8, 16, PROJECTIONS)


def test_llama_factorys_data_sets_and_freezing(tmp_path):
    chats = {"hf_hub_url": "c/d", "ms_hub_url": "e/f", "subset": "en", "formatting": "sharegpt"}
    chats |= {"columns": {"messages": "talk"}, "tags": {"role_tag": "role", "user_tag": "user"}}
    write_info(tmp_path, tickets=chats, more={"hf_hub_url": "g/h"}, exam={"hf_hub_url": "g/h", "split": "test"})
    theirs = {"dataset": "tickets,more", "mix_strategy": "interleave_over", "interleave_probs": "0.75,0.25"}
    theirs |= {"eval_dataset": "exam", "eval_strategy": "steps", "eval_steps": 50, "mask_history": True}
    config = imported(FACTORY | theirs | {"finetuning_type": "freeze", "freeze_trainable_layers": -3, "lora_rank": 8})
    tickets, trainer = config.data.mixture["tickets"], config.trainer
    assert (tickets.path, tickets.name, tickets.weight, tickets.columns) == ("c/d", "en", 0.75, {"messages": "talk"})
    assert (config.data.eval_dataset.split, trainer.eval_interval, config.data.collator.loss_on) == (
        "test",
        50,
        "last_turn",
    )
    assert (trainer.trained_layers.which, trainer.trained_layers.count, config.model.lora) == ("first", 3, None)
    assert trainer.frozen == ["^(embed_tokens|lm_head|norm)/"]
    run_import(FACTORY | {"dataset": "ticket"}).failed_with("no data set ticket", "Did you mean tickets?")


@pytest.mark.parametrize(
    ("theirs", "name", "ours"),
    [
        (
            AXOLOTL | {"rl": "dpo", "rl_beta": 0.3, "dpo_label_smoothing": 0.1},
            "DPO",
            {"beta": 0.3, "label_smoothing": 0.1},
        ),
        (AXOLOTL | {"rl": "ipo"}, "DPO", {"beta": 0.1, "loss_type": "ipo"}),
        (AXOLOTL | {"rl": "kto", "kto_desirable_weight": 0.2}, "KTO", {"desirable_weight": 0.2}),
        (AXOLOTL | {"rl": "orpo", "orpo_alpha": 0.2}, "ORPO", {"beta": 0.2}),
        (AXOLOTL | {"rl": "simpo", "cpo_alpha": 0, "simpo_gamma": 1}, "SimPO", {"beta": 0.1, "simpo_gamma": 1}),
        (AXOLOTL | {"reward_model": True, "num_labels": 1}, "Reward", {}),
        (
            AXOLOTL
            | {
                "rl": "grpo",
                "micro_batch_size": 6,
                "trl": {
                    "num_generations": 4,
                    "beta": 0.01,
                    "use_vllm": True,
                    "vllm_server_port": 1,
                    "reward_funcs": ["org/judge"],
                },
            },
            "GRPO",
            {"global_batch_size": 3, "beta": 0.01},
        ),
        (
            FACTORY | {"stage": "dpo", "pref_loss": "hinge", "pref_ftx": 0.5},
            "DPO",
            {"loss_type": "hinge", "rpo_alpha": 0.5},
        ),
        (FACTORY | {"stage": "dpo", "pref_loss": "simpo"}, "SimPO", {"beta": 0.1, "simpo_gamma": 0.5}),
        (FACTORY | {"stage": "dpo", "pref_loss": "orpo", "pref_beta": 0.2}, "ORPO", {"beta": 0.2}),
        (FACTORY | {"stage": "kto", "kto_rejected_weight": 2}, "KTO", {"undesirable_weight": 2}),
        (FACTORY | {"stage": "rm"}, "Reward", {}),
        (FACTORY | {"stage": "pt"}, "Pretrain", {"global_batch_size": 16 * 2048 // 512}),
        (TRL | {"undesirable_weight": 1.5, "beta": 0.2}, "KTO", {"undesirable_weight": 1.5, "beta": 0.2}),
        (
            TRL | {"teacher_model_name_or_path": "e/f", "top_k": 50, "min_p": 0.1},
            "Distill",
            {"top_k": 50, "min_p": 0.1},
        ),
        (TRL | {"center_rewards_coefficient": 0.01}, "Reward", {"center_rewards_coefficient": 0.01}),
        (TRL | {"teacher_model_name_or_path": "e/f"}, "Distill", {"teacher": "e/f", "on_policy": 1, "beta": 1}),
        (TRL | {"teacher_model_name_or_path": "e/f", "lmbda": 0}, "Distill", {"on_policy": 0, "beta": 0.5}),
    ],
)
def test_objectives(theirs, name, ours):
    trainer = imported(theirs, "--example-tokens", 512, fill=["data.dataset.path=rows.jsonl"]).trainer
    assert trainer.target.endswith(f".{name}Trainer")
    assert {key: getattr(trainer, key) for key in ours} == ours


@pytest.mark.parametrize(
    ("theirs", "rows", "entry"),
    [
        (
            {"stage": "kto"},
            [row | {"good": n % 2 == 0} for n, row in enumerate(TICKETS[:4])],
            {"prompt": "instruction", "response": "output", "kto_tag": "good"},
        ),
        ({"stage": "rm", "finetuning_type": "freeze"}, pairs.rows(4), {"chosen": "chosen", "rejected": "rejected"}),
    ],
)
def test_llama_factorys_other_stages_train(theirs, rows, entry, tiny_model, tmp_path):
    tiny.write_rows(tmp_path / "data" / "rows.jsonl", rows)
    write_info(tmp_path, tickets={"file_name": "rows.jsonl", "columns": entry})
    imported(FACTORY | theirs | {"per_device_train_batch_size": 2, "max_steps": 1, "cutoff_len": 128})
    run = train(tiny_model, tmp_path)
    assert run.column("step") == [1]
    if theirs["stage"] == "kto":  # the model is still its reference, so the sigmoid is at 0
        assert run.column("loss") == pytest.approx([0.5])


def test_trls_grpo_counts_answers_and_ours_prompts(tiny_model, tmp_path):
    theirs = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_generations": 4, "max_steps": 2}
    theirs |= {"max_prompt_length": 120, "max_completion_length": 8, "reward_weights": [1, 0.5], "scale_rewards": False}
    config = imported(TRL | theirs | {"reward_funcs": ["accuracy_reward", "think_format_reward"], "use_vllm": True})
    trainer = config.trainer
    assert (trainer.global_batch_size, config.data.collator.max_length, trainer.groups["slow"].lr) == (2, 128, 1e-6)
    assert ([each.name for each in trainer.rewards], trainer.scale_rewards) == (["math", "regex"], "none")
    tiny.write_rows(tmp_path / "sums.jsonl", [{"prompt": f"{n}+1?", "solution": str(n + 1)} for n in range(4)])
    with pytest.raises(AssertionError, match="has learnt nothing"):  # the tiny model earns neither reward
        train(tiny_model, tmp_path, "data.dataset.path=sums.jsonl", "trainer.log_rollouts=true")
    assert len((tmp_path / "run" / "rollouts.jsonl").read_text().splitlines()) == 2 * 8
    run_import(TRL | theirs | {"num_generations": 3}).failed_with("8 answers", "groups of 3")


def test_trls_cispo_and_its_rounds_of_calls_are_carried():
    theirs = {"loss_type": "cispo", "epsilon": 0.1, "epsilon_high": 4, "max_tool_calling_iterations": 3}
    trainer = imported(TRL | theirs | {"reward_funcs": ["accuracy_reward"]}).trainer
    assert (trainer.loss_type, trainer.epsilon_high, trainer.max_turns) == ("cispo", 4, 4)


def test_the_objective_can_be_given_where_no_key_tells_it():
    assert "It is read as dpo; --objective" in run_import(TRL | {"beta": 0.2}).succeeded().out
    config = imported(TRL | {"beta": 0.2}, "--objective", "kto")
    assert (config.trainer.target.endswith("KTOTrainer"), config.data.shuffle) == (True, False)
    assert imported(TRL, "--objective", "reward").trainer.groups["slow"].lr == 1e-4
    run_import(AXOLOTL, "--objective", "kto").failed_with("--objective is for TRL")


@pytest.mark.parametrize(
    "theirs",
    [
        TRL | {"reward_funcs": ["accuracy_reward", "mine.score"]},
        TRL | {"reward_funcs": ["./mine.py:score"]},
        AXOLOTL | {"rl": "grpo", "micro_batch_size": 4, "trl": {"reward_funcs": ["mine.score"]}},
    ],
)
def test_code_stays_out_of_the_recipe(theirs, tmp_path):
    (tmp_path / "mine.py").write_text("open('ran', 'w').close()\ndef score(): ...")
    assert "it names code" in run_import(theirs).failed_with("reward_funcs").out
    assert "mine.py:score" in run_import(theirs, "--accept-unsupported").succeeded().out
    call(trainers.run.main, ["recipe=ours.yaml"]).failed_with("needs a value for trainer.rewards")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("theirs", "key"),
    [
        (AXOLOTL | {"datasets": [{"path": "c/d", "type": "my_prompts.load"}]}, "datasets.0.type"),
        (AXOLOTL | {"datasets": [{"path": "c/d", "shards": 4}]}, "datasets.0.shards"),
        (AXOLOTL | {"datasets": [{"path": "c/d", "roles_to_train": ["user"]}]}, "datasets.0.roles_to_train"),
        (AXOLOTL | {"datasets": [{"path": "c/d", "type": {"format": "Q: {instruction}"}}]}, "datasets.0.type.format"),
        (AXOLOTL | {"plugins": ["mine.Plugin"]}, "plugins"),
        (AXOLOTL | {"tokens": ["<new>"]}, "tokens"),
        (AXOLOTL | {"lr_scheduler": "one_cycle"}, "lr_scheduler"),
        (AXOLOTL | {"rl": "simpo"}, "cpo_alpha"),
        (AXOLOTL | LORA | {"lora_modules_to_save": ["lm_head", "norm"]}, "lora_modules_to_save"),
        (AXOLOTL | LORA | {"peft_trainable_token_indices": [5]}, "peft_trainable_token_indices"),
        (AXOLOTL | LORA | {"lora_target_modules": ["q_proj", "lm_head"]}, "lora_target_modules"),
        (FACTORY | {"adapter_name_or_path": "saves/sft"}, "adapter_name_or_path"),
        (FACTORY | {"pissa_init": True}, "pissa_init"),
        (FACTORY | {"dataset": "pictures"}, "dataset_info.pictures.columns.images"),
        (FACTORY | {"dataset": "scripted"}, "dataset_info.scripted.script_url"),
        (TRL | {"num_generations": 8, "repetition_penalty": 1.1}, "repetition_penalty"),
        (TRL | {"num_generations": 8, "steps_per_generation": 4}, "steps_per_generation"),
        (TRL | {"loss_type": "sapo"}, "loss_type"),
        (TRL | {"teacher_model_name_or_path": "e/f", "lmbda": 0.5}, "temperature"),
    ],
)
def test_what_would_train_otherwise_must_be_accepted(theirs, key, tmp_path):
    pictures = {"file_name": "a.json", "columns": {"images": "images"}}
    write_info(tmp_path, tickets={"file_name": "a.json"}, pictures=pictures, scripted={"script_url": "loader"})
    run_import(theirs).failed_with(f"does not support {key}, so")
    assert f"Left out, as not supported: {key}." in run_import(theirs, "--accept-unsupported").succeeded().out


@pytest.mark.parametrize(
    ("theirs", "message"),
    [
        ({"learning_rate": 1e-4, "n_iters": 100}, "no known format"),
        (TRL | {"learning_rate": 1e-4, "use_lora": True, "model_max_length": 512}, "model_max_length, use_lora"),
        ({"model": "a/b", "dataset": ["c/d"], "num_train_epochs": 1}, "no known format"),
        ({"model": "a/b", "train_type": "lora", "num_train_epochs": 1}, "ms-swift"),
        (TRL | {"num_generations": 2, "reward_clip_range": None}, "RLOO"),
        (FACTORY | {"stage": "ppo"}, "stage is ppo"),
        (FACTORY | {"do_train": False, "do_predict": True}, "trains nothing"),
        (AXOLOTL | {"adapter": "lora"}, "lora_alpha"),
        (AXOLOTL | {"datasets": "rows.jsonl"}, "should be a list"),
        (AXOLOTL | {"micro_batch_size": 0}, "micro_batch_size is 0"),
    ],
)
def test_what_gives_no_recipe_with_any_flag(theirs, message, tmp_path):
    run_import(theirs, "--accept-unsupported").failed_with(message)
    assert not (tmp_path / "ours.yaml").exists()


@pytest.mark.peer
@pytest.mark.parametrize(
    ("name", "ours"),
    [(name, name) for name in ("DPO", "GRPO", "KTO", "ORPO", "Reward", "SFT")]
    + [("Distillation", "Distill"), ("CPO", "DPO")],
)
def test_all_of_trls_own_defaults_are_read(name, ours):
    module = importlib.import_module(f"trl.experimental.{name.lower()}" if name in ("ORPO", "CPO") else "trl")
    theirs = getattr(module, f"{name}Config")("out", use_cpu=True)
    fill = ["initialization=a/b", "data.dataset.path=c/d"]
    fill += {"GRPO": ["trainer.rewards=[math]"], "Distill": ["trainer.teacher=e/f"]}.get(ours, [])
    trainer = imported(theirs.to_json_string(), devices=1, fill=fill).trainer
    assert (trainer.target.rpartition(".")[2], trainer.groups["slow"].lr) == (f"{ours}Trainer", theirs.learning_rate)
    assert trainer.global_batch_size * getattr(theirs, "num_generations", 1) == theirs.per_device_train_batch_size


def test_a_trl_runs_summary_has_trls_defaults_as_its_config_does():
    arguments = {"learning_rate": 1e-6, "desirable_weight": 1.0, "use_peft": True, "disable_dropout": False}
    for source in (TRL | arguments, {"model": "a/b", "dataset_path": "c/d", "trainer_args": arguments}):
        config = imported(source)
        assert (config.data.shuffle, config.model.lora.dropout) == (False, 0.05)
