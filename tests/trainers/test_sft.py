import json

import numpy as np
import pytest
import yaml
from transformers import AutoTokenizer

import trainers.run
from configs.loading import load_config
from tests.support import peer, tiny
from tests.support.runs import SftRun, call, export
from tests.support.templates import published

CHATS = [row["episode_00"] for row in tiny.horizons(8)]


@pytest.fixture
def base_model(tmp_path):
    (tiny.write_model(tmp_path / "base") / "chat_template.jinja").unlink()
    return tmp_path / "base"


def test_the_loss_is_the_mean_over_all_targets_of_an_update(run, tmp_path):
    # With no weight on the rest, the horizon objective is the same mean. Its loss is checked against PyTorch's.
    run.data = tiny.write_rows(tmp_path / "chats.jsonl", [{"messages": chat} for chat in CHATS])
    whole = (
        "data.collator.max_length=128",
        "data.shuffle=false",
        "trainer.max_steps=1",
        "trainer.groups.slow.warmup_steps=0",
    )
    run.train(*whole, "data.collator.cluster_length=1", "trainer.aux_loss_weight=0", "trainer.frozen=[]").succeeded()
    spelt = list(map(tiny.spell_out, CHATS))
    rows = [{"input_ids": tokens, "completion_mask": mask} for tokens, mask in spelt]
    for number, data in enumerate([run.data, tiny.write_rows(tmp_path / "ids.jsonl", rows)]):
        sft = SftRun(tmp_path / f"sft{number}", run.model, data)
        sft.train(*whole).succeeded()
        assert sft.column("target_count") == [sum(sum(mask) for _, mask in spelt[:4])]
        for name in ("loss", "grad_norm"):
            np.testing.assert_allclose(sft.column(name), run.column(name), rtol=1e-5)


def test_a_base_model_pre_trains_on_a_mixture_and_resumes_exactly(base_model, tmp_path):
    (tmp_path / "web.txt").write_text("".join(f"Text number {n}.\n" for n in range(150)))
    tiny.write_rows(tmp_path / "code.jsonl", [{"content": f"x = {n}\n" * n} for n in range(1, 20)])
    data = (
        "recipe=pretrain",
        f"data.mixture.web.path={tmp_path / 'web.txt'}",
        f"data.mixture.code.path={tmp_path / 'code.jsonl'}",
        "data.mixture.code.columns.text=content",
        "data.mixture.code.streaming=true",
        "data.shuffle_window=3",
        "data.held_out=4",
    )
    whole, resumed = (SftRun(tmp_path / name, base_model, None) for name in ("whole", "resumed"))
    assert "examples were split" in whole.train(*data, "trainer.max_steps=10").succeeded().out
    for steps in (3, 10):
        resumed.train(*data, f"trainer.max_steps={steps}").succeeded()
    resumed.assert_same_as(whole)
    assert whole.metrics()[-1]["eval_loss"] < whole.metrics()[0]["initial_eval_loss"]
    export(whole.folder, tmp_path / "out").succeeded()
    assert json.loads((tmp_path / "out" / "generation_config.json").read_text())["eos_token_id"] == [259, 256]


@pytest.mark.parametrize("lender", ["model", "file"])
def test_the_export_has_the_borrowed_template_and_stops_on_the_chosen_token(lender, base_model, tiny_model, tmp_path):
    (tmp_path / "phi.jinja").write_text(published("phi3_5"))  # its own `<|end|>` is no token of the model's
    run = SftRun(
        tmp_path / "run", base_model, tiny.write_rows(tmp_path / "a.jsonl", [{"question": "q", "answer": "a"}])
    )
    run.train().failed_with("a.jsonl, line 1", "data.collator.chat_template")
    template = tiny_model if lender == "model" else tmp_path / "phi.jinja"
    options = f"data.collator.chat_template={template}", "data.collator.end_of_turn=<|im_end|>"
    run.train(*options, "trainer.export_final=true").succeeded()
    assert run.column("target_count") == [2]
    tokenizer = AutoTokenizer.from_pretrained(run.folder / "export")
    chat = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    assert "\na<|im_end|>\n" in tokenizer.apply_chat_template(chat, tokenize=False)
    assert tokenizer.eos_token_id == tiny.END
    assert json.loads((run.folder / "export" / "generation_config.json").read_text())["eos_token_id"] == [259, tiny.END]


@pytest.mark.parametrize("recipe", ["sft", "pretrain", "horizon"])
def test_the_printed_config_loads_again(recipe, tmp_path):
    mixture = "data.mixture={a:{path:a.txt,weight:3},b:{path:b.csv}}", "data.mixture.b.columns.text=Frage, 1"
    arguments = [f"name={recipe}", "initialization=a/b", *mixture, "data.held_out=0.01"]
    printed = call(trainers.run.main, [*arguments, "--cfg", "job"]).succeeded().out
    assert yaml.safe_load(printed)["data"]["mixture"]["b"]["columns"] == {"text": "Frage, 1"}
    (tmp_path / "mine.yaml").write_text(printed)
    assert load_config([f"recipe={tmp_path / 'mine.yaml'}"]) == load_config(arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("name=sft data.collator.cluster_length=4", "cluster_length has no effect outside HorizonLMTrainer"),
        ("name=pretrain data.collator.loss_on=assistant", "loss_on has no effect outside SFTTrainer"),
        ("name=horizon data.collator.overlong=drop", "overlong has no effect outside SFTTrainer and PretrainTrainer"),
        ("name=sft data.collator._target_=collators.horizon.HorizonCollator", "needs data.collator._target_="),
        ("name=sft data.mixture.a.path=b", "not both"),
        ("name=sft data.held_out=5 data.eval_dataset.path=b", "not both"),
        ("name=sft data.dataset=null", "nothing to train on"),
        ("name=sft data.dataset.weight=2", "Unknown key data.dataset.weight"),
        ("name=sft data.dataset.columns.promt=q", "data.dataset.columns cannot be 'promt'"),
    ],
)
def test_a_key_without_effect_is_refused(arguments, message):
    call(trainers.run.main, ["initialization=a/b", "data.dataset.path=a", *arguments.split()]).failed_with(message)


@pytest.mark.parametrize(
    "url", ["s3://id:zebra/x@runs/a.csv", "gs://zebra@runs/a.csv", "s3://runs/a.csv?Signature=zebra"]
)
def test_credentials_in_a_url_are_refused_and_not_shown(url):
    outcome = call(trainers.run.main, ["name=sft", "initialization=a/b", f"data.dataset.path={url}", "--cfg", "job"])
    assert "zebra" not in outcome.failed_with("holds credentials").err + outcome.out


@pytest.mark.peer
def test_20_updates_match_trl(sft, tmp_path):
    import datasets
    import trl

    sft.model = tiny.write_model(tmp_path / "qwen", **tiny.VARIANTS["qwen2"])
    chats = [row["episode_00"] for row in tiny.horizons(38)]  # an epoch's last update is short
    rows = [{"input_ids": ids, "completion_mask": list(map(int, mask))} for ids, mask in map(tiny.spell_out, chats)]
    sft.data = tiny.write_rows(tmp_path / "chats.jsonl", [{"messages": chat} for chat in chats])
    group = "{schedule:cosine,warmup_steps:3,decay_steps:null,b2:0.999,weight_decay:0.5,no_weight_decay:'bias|scale'}"
    whole = "data.shuffle=false", "data.collator.max_length=128", "trainer.epochs=2"
    from_zero = "trainer.groups.slow.initial_lr=0"  # TRL's first update has the rate 0
    sft.train(f"trainer.groups.slow={group}", from_zero, *whole).succeeded()

    settings = trl.SFTConfig(
        str(tmp_path / "trl"),
        use_cpu=True,
        bf16=False,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        num_train_epochs=2,
        completion_only_loss=True,
        train_sampling_strategy="sequential",
        learning_rate=3e-3,
        lr_scheduler_type="cosine",
        warmup_steps=3,
        weight_decay=0.5,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    data, tokenizer = datasets.Dataset.from_list(rows), AutoTokenizer.from_pretrained(sft.model)
    trainer = trl.SFTTrainer(peer.load(sft.model), settings, train_dataset=data, processing_class=tokenizer)
    trainer.train()
    history = [line for line in trainer.state.log_history if "loss" in line]
    assert len(history) == 20
    for ours, theirs in (("loss", "loss"), ("lr", "learning_rate"), ("grad_norm", "grad_norm")):
        np.testing.assert_allclose(sft.column(ours), [float(line[theirs]) for line in history], rtol=2e-4)
