"""`generate`, `chat`, `evaluate` and `export` with a vision-language model."""

import io
import json
import sys

import pytest

import tools.chat
import tools.evaluate
import tools.export
import tools.generate
from horizonlm import Sampler, Sampling, open_model
from tests.support import tiny, vision
from tests.support.runs import call
from tests.support.vision import ROWS, ImageRun, asking


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """It learns to tell two images of the same size apart, which the same tokens stand for."""
    rows = [{"prompt": "Which?", "completion": name, "image": f"{name}.png"} for name in "ab"]
    run = ImageRun.within(tmp_path_factory.mktemp("images"), "idefics3", rows)
    for seed, name in enumerate("ab"):
        vision.noise(20, 20, seed).save(run.data.with_name(f"{name}.png"))
    run.train("trainer.max_steps=40", "trainer.groups.slow.lr=1e-2").succeeded()
    return run


def generate(*arguments):
    return call(tools.generate.main, [*arguments, "--max-tokens", "4"])


def test_generate_takes_images_from_a_flag_and_from_rows(run):
    assert generate(run.folder, "Which?", "--image", run.data.with_name("b.png")).succeeded().out.strip() == "b"
    lines = generate(run.folder, "--file", run.data, "--json").succeeded().out.splitlines()
    assert [json.loads(line)["text"].strip() for line in lines] == ["a", "b"]


def test_python_takes_images_as_parts_of_messages(run):
    parts = [[{"type": "image", "image": vision.noise(20, 20, seed)}, *asking("Which?")["content"]] for seed in (1, 0)]
    questions = [[{"role": "user", "content": each}] for each in parts]
    assert [each.strip() for each in Sampler(open_model(run.folder)).answer(questions, Sampling(4))] == ["b", "a"]


def test_chat_takes_an_image_with_any_message(run, monkeypatch):
    first, second = (run.data.with_name(name) for name in ("a.png", "b.png"))
    script = f"Which?\n/clear\n/image {second}\nWhich?\n/image {first}\nAnd this?\n"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(script.encode())))
    said = call(tools.chat.main, [run.folder, "--image", first, "--max-tokens", "4"]).succeeded().out.split("\n\n")

    def turn(image, text):
        return {"role": "user", "content": [{"type": "image", "path": str(image)}, {"type": "text", "text": text}]}

    messages = [turn(second, "Which?"), {"role": "assistant", "content": said[1]}, turn(first, "And this?")]
    assert [each.strip() for each in said[:2]] == ["a", "b"]
    assert said[2].strip() == Sampler(open_model(run.folder)).answer(messages, Sampling(4))[0].strip()


def test_evaluate_shows_the_model_each_rows_image(run):
    outcome = call(tools.evaluate.main, [run.folder, "--exact-match", "--max-tokens", "4", "--json"]).succeeded()
    assert json.loads(outcome.out)["exact_match"] == 1


def test_a_run_on_images_is_evaluated_on_text_too(run, tmp_path):
    text = tiny.write_rows(tmp_path / "text.jsonl", [ROWS[1]])
    keys = f"data.dataset.path={text}", "model.train_vision=all", "+data.collator.image_processor.do_normalize=false"
    assert json.loads(call(tools.evaluate.main, [run.folder, *keys, "--json"]).succeeded().out)["eval_loss"] > 0


def test_an_image_that_breaks_off_names_its_row(run, tmp_path):
    vision.noise(70, 62).save(cut := tmp_path / "cut.jpg")
    cut.write_bytes(cut.read_bytes()[:-900])
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [ROWS[1], ROWS[0] | {"images": ["cut.jpg"]}])
    generate(run.folder, "--file", rows).failed_with("line 2", "cut.jpg is damaged")
    keys = f"data.dataset.path={rows}", "data.collator.skip_bad_rows=true", "--exact-match", "--max-tokens", "4"
    assert json.loads(call(tools.evaluate.main, [run.folder, *keys, "--json"]).succeeded().out)["answers"] == 1


def test_a_bad_image_or_a_model_without_a_tower_is_refused(run, tiny_model):
    generate(run.folder, "Which?", "--image", "nowhere.png").failed_with("nowhere.png is missing")
    generate(tiny_model, "Which?", "--image", run.data.with_name("a.png")).failed_with("has no vision tower")


def test_a_gguf_file_that_would_lose_the_tower_is_refused(run, tmp_path):
    for model in (run.folder, run.model):
        call(tools.export.main, [model, "--gguf", tmp_path / "m.gguf"]).failed_with("vision tower", "--text-only")
    assert not (tmp_path / "m.gguf").exists()


def test_a_tower_that_does_not_fit_its_config_is_refused(tmp_path):
    run = ImageRun.within(tmp_path, "qwen3_5", [ROWS[0]])
    for changes, cause in (
        ({"depth": 3}, "visual.blocks.2.norm1.weight should be"),
        ({"hidden_act": "relu"}, "hidden_act is 'relu'"),
    ):
        config = vision.CONFIGS["qwen3_5"]
        tiny.write_rows(run.model / "config.json", [config | {"vision_config": config["vision_config"] | changes}])
        run.train().failed_with(cause)
