"""A command replaces only what it wrote, never an input, and publishes nothing of this machine."""

import json
import os
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from gguf import GGUFReader
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from horizonlm_base.location import LocalLocation, locate
import tools.benchmark
import tools.doctor
import tools.export
import tools.plan
import tools.report
import tools.spectrum
from configs.loading import load_config
from horizonlm import UserError, export_adapter, export_gguf, export_model, open_model
from horizonlm_store.export.model_card import model_card
from horizonlm_store.export.model_folder import write_model
from horizonlm_store.guard import claim, claim_file
from horizonlm_store.hub_repo import HubRepo
from horizonlm_store.lineage import describe_origin
from tests.support import tiny
from tests.support.buckets import bucket_server
from tests.support.gguf_models import sentence_pieces
from tests.support.hub_server import Repo
from tests.support.runs import FIXTURES, assert_same_arrays, call, export, read_tensors
from tests.trainers.test_peft_adapters import write_adapter
from tools import diagnosis

SECRET = "the key to the safe"


def contents(folder):
    files = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


@pytest.fixture
def desk(tmp_path, monkeypatch):
    """The working folder, with the LoRA run `lora`, its base `model` and its data `chats.jsonl`."""
    shutil.copytree(FIXTURES / "released_runs" / "lora", tmp_path / "lora")
    shutil.copy(FIXTURES / "released_runs" / "chats.jsonl", tmp_path)
    shutil.copytree(FIXTURES / "format_1" / "model", tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    "command",
    [
        "lora --adapter --out model",
        "lora --base --out model",
        "lora --out alias",
        "lora --out new/../model",
        "lora --out lora",
        "lora --out .",
        "lora --out lora/resume/000000000002",
        "lora --out lora/resume/000000000009",
        "lora --tokenizer other --out other",
        "lora --gguf chats.jsonl",
        "lora --gguf lora/metrics.jsonl",
        "model --out model/",
        "model --out alias",
        "model --gguf model/model.safetensors",
        "model --gguf model/adapter_config.json",
        "model --gguf hard.gguf",
        "links --out model",
        "adapter --out model",
        "adapter --out adapter",
        "adapter --base-model other --out other",
        "finished --out finished/export",
    ],
)
def test_no_export_changes_an_input(command, desk):
    for name in ("other", "finished/export"):
        shutil.copytree("model", name)
    Path("alias").symlink_to("model")
    Path("hard.gguf").hardlink_to("model/model.safetensors")
    shutil.copytree(desk / "model", "links", copy_function=os.symlink)
    export("lora", "adapter", "--adapter").succeeded()
    before = contents(desk)
    call(tools.export.main, [*command.split(), "--overwrite"]).failed_with(command.split()[-2])
    assert contents(desk) == before


def test_the_python_functions_spare_a_base_that_the_run_named_from_another_folder(desk, monkeypatch):
    monkeypatch.chdir("lora")
    before, model = contents(desk), open_model(".")
    for function in (export_model, export_adapter):
        with pytest.raises(UserError, match="an input"):
            function(model, desk / "model", overwrite=True)
    with pytest.raises(UserError, match="did not write"):
        export_gguf(model, desk / "lora" / "metrics.jsonl", overwrite=True)
    assert contents(desk) == before


def test_an_input_in_a_bucket_or_on_the_hub_is_spared(tiny_model, hub, tmp_path):
    with bucket_server("s3"):
        export(tiny_model, "s3://runs/finished/export").succeeded()
        export("s3://runs/finished", "s3://runs/finished/export", "--overwrite").failed_with("an input")
        export(tiny_model, "s3://runs/finished", "--overwrite").failed_with("did not write")
        export(tiny_model, "s3://runs/finished/export", "--overwrite").succeeded()
    repo = hub.add("me/source", tiny_model, private=True)
    export("me/source", tmp_path, "--push", "me/source").failed_with("--push", "an input")
    assert (repo.commits, contents(tmp_path)) == ([], {})


def test_what_only_looks_like_an_input_stops_nothing(tmp_path, monkeypatch):
    (tmp_path / "rows.jsonl").write_text("{}")
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path / "out")
    claim(locate("."), "--out", ["../rows.jsonl", "owner/model", "builtin:orders", "~nobody here"], lambda _: False)
    with pytest.raises(UserError, match="an input"):
        claim_file(tmp_path / "rows.jsonl", "--out", ["../*.jsonl"], b"{")


def test_overwrite_leaves_a_clean_export_and_the_users_own_files(unbroken, tmp_path):
    export(unbroken.folder, tmp_path / "clean").succeeded()
    out = tiny.write_model(tmp_path / "older", files=2)
    stale = "special_tokens_map.json added_tokens.json vocab.json merges.txt tokenizer.model chat_template.json "
    stale += "additional_chat_templates/tool_use.jinja preprocessor_config.json pytorch_model.bin adapter_config.json"
    own = dict.fromkeys(("LICENSE", "tokenizer_notes.txt", "model.gguf", "results/config.json"), b"mine")
    for name in [*stale.split(), *own]:
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_text("mine")
    export(unbroken.folder, out, "--overwrite").succeeded()
    assert contents(out) == contents(tmp_path / "clean") | own


@pytest.mark.parametrize("names", [["README.md"], ["README.md", "config.json"], ["README.md", ".partial-export-a"]])
def test_a_folder_that_holds_no_model_is_refused(names, tiny_model, tmp_path):
    for name in names:
        (tmp_path / name).write_text("mine")
    export(tiny_model, tmp_path, "--overwrite").failed_with("did not write")
    assert contents(tmp_path) == dict.fromkeys(names, b"mine")


def test_the_same_export_mends_one_that_ended_while_it_moved_its_files(tiny_model, tmp_path, monkeypatch):
    export(tiny_model, tmp_path / "clean").succeeded()
    move = LocalLocation.move_to

    def move_all_but_the_config(file, target):
        if target.name == "config.json":
            raise KeyboardInterrupt
        move(file, target)

    with monkeypatch.context() as patch:
        patch.setattr(LocalLocation, "move_to", move_all_but_the_config)
        assert export(tiny_model, tmp_path / "out").status == 130
    assert "model.safetensors" in contents(tmp_path / "out")
    export(tiny_model, tmp_path / "out").succeeded()
    assert contents(tmp_path / "out") == contents(tmp_path / "clean")


def test_the_card_has_no_place_and_no_notes():
    data = {"dataset": {"path": "/home/ann/my data/a.jsonl"}, "mixture": {"b": {"path": "gs://ann/b.csv"}}}
    trainer = {"run_dir": "ann/runs", "rewards": [{"file": "~/ann/score.py"}], "wandb": {"project": "ann"}}
    config = {"notes": "ask ann", "initialization": "../ann/base", "data": data, "trainer": trainer}
    card = model_card({"step": 1, "config": config})
    assert "ann" not in card
    assert all(f": {name}\n" in card for name in ("a.jsonl", "b.csv", "score.py", "base"))


def test_no_file_of_an_export_or_a_push_names_a_local_place(sft, hub, tmp_path):
    sft.model = shutil.copytree(sft.model, tmp_path / "base model")
    settings = json.loads((file := sft.model / "tokenizer_config.json").read_text())
    file.write_text(json.dumps(settings | {"special_tokens_map_file": str(tmp_path / "old.json")}))
    sft.train("model.lora.rank=2", "trainer.max_steps=1", f"notes={SECRET}").succeeded()
    export(sft.folder, tmp_path / "adapter", "--adapter", "--push", "me/adapter").succeeded()
    export(sft.folder, tmp_path / "out" / "run").succeeded()
    export(tmp_path / "adapter", tmp_path / "out" / "merged").succeeded()
    export_gguf(open_model(sft.folder), tmp_path / "out" / "a.gguf")
    files = contents(tmp_path / "out") | hub.repos["me/adapter"].files
    assert "adapter_config.json" in files
    assert not [name for name in files if any(each.encode() in files[name] for each in (str(tmp_path), SECRET))]


def test_a_push_replaces_the_whole_of_an_older_model_and_checks_the_repository_first(tiny_model, hub, tmp_path):
    older = dict.fromkeys(("special_tokens_map.json", "adapter_config.json", "pytorch_model.bin"), b"old")
    own = {"LICENSE": b"mine", "000000000002/tokenizer/vocab.json": b"a checkpoint's"}
    hub.repos["me/model"] = Repo(older | own)
    export(tiny_model, tmp_path, "--push", "me/model").failed_with("is public", "--public")
    assert contents(tmp_path) == {}
    export(tiny_model, tmp_path, "--push", "me/model", "--public").succeeded()
    assert hub.repos["me/model"].files == contents(tmp_path) | own


@pytest.mark.parametrize(("repo", "cause"), [("null", "HF_ID"), ("a/b", "its own initialization")])
def test_a_final_push_needs_a_repository_that_is_no_input(repo, cause):
    keys = ["name=sft", "initialization=a/b", "data.dataset.path=c/d", "trainer.export_final=true"]
    with pytest.raises(UserError, match=cause):
        HubRepo.for_run(load_config([*keys, f"trainer.huggingface={{push_final:true,repo_id:{repo}}}"]))


@pytest.mark.parametrize(
    "name", ["tokenizer.model", "generation_config.json", "additional_chat_templates/a.jinja", "added_tokens.json"]
)
def test_a_link_out_of_the_model_is_not_followed(name, tiny_model, tmp_path):
    (tmp_path / "secret.json").write_text(json.dumps({SECRET: 1}))
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / name).parent.mkdir(exist_ok=True)
    (model / name).symlink_to(tmp_path / "secret.json")
    outcome = export(model, tmp_path / "out")
    outcome.succeeded() if name == "tokenizer.model" else outcome.failed_with(name, "outside the model")
    assert not [file for file, content in contents(tmp_path / "out").items() if SECRET.encode() in content]


def test_the_hubs_cache_and_a_folder_of_links_are_read_through_their_links(tiny_model, hub, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "tokenizer.model").write_text("scores")
    hub.add("me/pieces", model)
    assert (open_model("me/pieces").tokenizer_folder() / "tokenizer.model").is_symlink()
    export("me/pieces", tmp_path / "from-hub").succeeded()
    assert (tmp_path / "from-hub" / "tokenizer.model").read_text() == "scores"
    export(shutil.copytree(model, tmp_path / "links", copy_function=os.symlink), tmp_path / "out").succeeded()
    assert (tmp_path / "out" / "chat_template.jinja").read_text() == (model / "chat_template.jinja").read_text()


@pytest.mark.parametrize(("size", "dtype"), [(1e-3, np.float32), (1.0, ml_dtypes.bfloat16)])
def test_a_merged_adapter_is_written_in_the_narrowest_type_that_keeps_it(size, dtype, tmp_path):
    base = tiny.write_model(tmp_path / "base", ml_dtypes.bfloat16)
    file = write_adapter(tmp_path / "adapter", base) / "adapter_model.safetensors"
    save_file({name: each * size if "lora_B" in name else each for name, each in load_file(file).items()}, file)
    model = open_model(file.parent)
    assert write_model(model, locate(tmp_path / "chosen")).rounded_away <= 0.1
    assert {each.dtype for each in read_tensors(tmp_path / "chosen").values()} == {np.dtype(dtype)}
    export_gguf(model, tmp_path / "a.gguf")
    assert ("BF16" in {each.tensor_type.name for each in GGUFReader(tmp_path / "a.gguf").tensors}) == (size == 1)

    export_model(model, tmp_path / "exact", "float32")
    share = write_model(model, locate(tmp_path / "rounded"), "bfloat16").rounded_away
    exact, rounded, initial = (
        np.concatenate([each.astype(float).ravel() for _, each in sorted(read_tensors(tmp_path / name).items())])
        for name in ("exact", "rounded", "base")
    )
    assert share == pytest.approx(np.linalg.norm(rounded - exact) / np.linalg.norm(exact - initial), rel=0.01)


def test_a_run_is_written_in_float32_if_its_change_is_small_or_unknown(unbroken, tmp_path):
    model = open_model(unbroken.folder)
    model.checkpoint.metadata.update(compute_dtype="bfloat16", export_dtype="bfloat16")
    origin = model.checkpoint.metadata["origins"]["initialization"]
    export_model(model, tmp_path / "exact", "float32")

    def written_from(initial):
        origin.update(name=str(initial), sample=describe_origin(open_model(initial), None)["sample"])
        export_model(model, tmp_path / "out", overwrite=True)
        return {each.dtype.name for each in read_tensors(tmp_path / "out").values()}

    # The weights are about 0.2, which bfloat16 rounds by about 0.00035: 6% and 14% of these changes.
    assert written_from(tiny.write_changed_copy(tmp_path / "exact", tmp_path / "far", 0.006)) == {"bfloat16"}
    assert written_from(tiny.write_changed_copy(tmp_path / "exact", tmp_path / "near", 0.0025)) == {"float32"}
    shutil.rmtree(tmp_path / "near")
    assert write_model(model, locate(tmp_path / "asked"), "bfloat16").rounded_away is None
    assert write_model(model, locate(tmp_path / "unknown")).rounded_away == 0
    assert_same_arrays(read_tensors(tmp_path / "unknown"), read_tensors(tmp_path / "exact"))


def test_an_export_without_its_towers_must_be_asked_for(unbroken, tmp_path):
    model = open_model(unbroken.folder)
    model.checkpoint.metadata["origins"]["initialization"].update(name=str(tmp_path / "gone"), surroundings="towers")
    with pytest.raises(UserError, match=r"towers.*--text-only"):
        export_model(model, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    export_model(model, tmp_path / "out", text_only=True)
    assert read_tensors(tmp_path / "out").keys() == read_tensors(unbroken.model).keys()


def test_an_adapter_brings_a_base_that_peft_could_not_load_and_keeps_it_off_the_hub(desk, hub):
    original = read_tensors("model")
    shutil.rmtree("model")
    assert not export("lora", "adapter", "--adapter", "--push", "me/adapter").succeeded().err
    base = json.loads(Path("adapter/adapter_config.json").read_text())["base_model_name_or_path"]
    assert_same_arrays(read_tensors(base), original)
    assert not [name for name in hub.repos["me/adapter"].files if "/" in name]
    export("lora", "adapter", "--overwrite").succeeded()
    assert not Path(base).exists()


def test_an_export_has_the_tokenizer_of_its_training_or_is_refused(tmp_path):
    model = tiny.write_model(tmp_path / "model", vocab_size=490, **tiny.VARIANTS["qwen2"])
    sentence_pieces("none").save_pretrained(tmp_path / "pieces")
    assert not export(model, tmp_path / "out", "--tokenizer", tmp_path / "pieces").succeeded().err
    expected = Tokenizer.from_file(str(tmp_path / "pieces" / "tokenizer.json")).encode("the answer is 42").ids
    assert AutoTokenizer.from_pretrained(tmp_path / "out").encode("the answer is 42") == expected
    (model / "tokenizer.json").unlink()
    export(model, tmp_path / "bare").failed_with("no tokenizer", "--tokenizer")


def test_a_report_and_spectra_replace_only_their_own(desk):
    before = contents(desk)
    Path("page.html").write_text("<!doctype html>\n<p>mine")
    for name in ("chats.jsonl", "lora/metrics.jsonl", "model/config.json", "page.html", "model"):
        call(tools.report.main, ["lora", "--out", name]).failed_with("--out")
    assert contents(desk) == before | {"page.html": b"<!doctype html>\n<p>mine"}
    Path("lora/checkpoints").mkdir()
    for _ in range(2):
        call(tools.spectrum.main, ["lora", "--save"]).succeeded()
        call(tools.report.main, ["lora", "--out", "new/page.html"]).succeeded()
    Path("lora/spectra/000000000002.json").write_text("{}")
    call(tools.spectrum.main, ["lora", "--save"]).failed_with("did not write")


@pytest.mark.parametrize(
    ("main", "arguments"),
    [
        (tools.doctor.main, "--json mine.svg"),
        (tools.benchmark.main, "faults --json mine.svg"),
        (tools.benchmark.main, "sft --chart mine.svg"),
        (tools.benchmark.main, "sft --json new.svg --chart ./new.svg"),
        (tools.plan.main, "name=qwen-code-sft --gpu h100-8 --program mine.svg"),
    ],
)
def test_a_users_file_stops_a_command_before_its_work(main, arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.svg").write_text("<?xml?><svg/>")
    assert not call(main, arguments.split()).failed_with(arguments.split()[-2]).out
    assert contents(tmp_path) == {"mine.svg": b"<?xml?><svg/>"}


@pytest.mark.parametrize("image", ["a.png", "a.svg"])
def test_a_command_runs_again_onto_its_own_files(image, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(diagnosis, "run_checks", list)
    for speed in (1, 2):
        results = {"contenders": {"ours": {"tokens_per_second": speed, "repeats": [speed]}}}
        monkeypatch.setattr("tools.benchmarks.cpu.run", lambda *_, results=results: results)
        call(tools.benchmark.main, ["sft", "--json", "speeds.json", "--chart", image]).succeeded()
        call(tools.doctor.main, ["--json", "findings.json"]).succeeded()
    assert json.loads(Path("speeds.json").read_text()) == {"suite": "sft"} | results
