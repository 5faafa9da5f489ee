"""The real SmolVLM-256M-Instruct, beside PyTorch. These download the model."""

import io
import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from collators.sources.shapes import generate_shapes
from tests.support import jobs, vision
from tests.support.runs import ROOT
from tests.support.vision import ROWS, ImageRun, asking

pytestmark = pytest.mark.peer


@pytest.fixture(scope="module")
def smolvlm(user_env):
    script = "from horizonlm import open_model; m = open_model('HuggingFaceTB/SmolVLM-256M-Instruct'); "
    script += "m.weights(); print(m.tokenizer_folder())"
    return Path(
        subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, env=user_env, text=True).splitlines()[-1]
    )


def test_the_loss_on_an_image_in_tiles_is_that_of_transformers(smolvlm, tmp_path):
    import torch
    from transformers import AutoProcessor

    run = ImageRun(tmp_path / "run", smolvlm, vision.write_data(tmp_path / "data", ROWS[:2]))
    with run.process(
        "data.collator.image_processor={size:{longest_edge:1024}}",
        "trainer.micro_batch_tokens=256",
        "model.lora.rank=1",
        XLA_FLAGS="",
    ) as process:
        jobs.outcomes([process])[0].succeeded()

    model, processor = vision.load(smolvlm), AutoProcessor.from_pretrained(smolvlm, size={"longest_edge": 1024})
    with torch.no_grad():
        log_probs = torch.cat([vision.peer_log_probs(model, processor, row, run.data.parent) for row in ROWS[:2]])
    assert run.column("atom_count")[0] > 3 * 64
    assert run.column("loss") == pytest.approx([-log_probs.mean().item()], abs=1e-4)


@pytest.mark.long
def test_a_killed_run_resumes_to_the_bit(smolvlm, tmp_path):
    run = ImageRun(tmp_path / "run", smolvlm, vision.write_data(tmp_path / "data"))
    keys = "data.collator.image_processor={do_image_splitting:false}", "model.lora.rank=4", "trainer.max_steps=6"
    keys += "trainer.global_batch_size=2", "trainer.micro_batch_tokens=256", "trainer.checkpoint.resume_interval=2"
    with (whole := run.sibling("whole")).process(*keys, XLA_FLAGS="") as process:
        jobs.outcomes([process])[0].succeeded()
    with run.process(*keys, XLA_FLAGS="") as process:
        while not run.steps("resume"):
            run.wait_for_step(3, process)
        process.send_signal(signal.SIGKILL)
    assert run.steps("resume")[-1] < 6
    with run.process(*keys, XLA_FLAGS="") as process:
        jobs.outcomes([process])[0].succeeded()
    run.assert_same_as(whole)


@pytest.mark.long
def test_the_quickstart_learns_and_transformers_gives_the_same_answers_from_its_export(user_env, tmp_path):
    from transformers import AutoProcessor

    def command(*arguments):
        return subprocess.check_output([sys.executable, "-m", *map(str, arguments)], cwd=ROOT, env=user_env, text=True)

    command("trainers.run", "name=quickstart-images", f"trainer.run_dir={tmp_path / 'run'}")
    scores = command(
        "tools.evaluate", tmp_path / "run", "--exact-match", "--json", "--generations", tmp_path / "answers.jsonl"
    )
    assert json.loads(scores)["exact_match"] > 0.8

    command("tools.export", tmp_path / "run", "--out", tmp_path / "out")
    model, processor = vision.load(tmp_path / "out"), AutoProcessor.from_pretrained(tmp_path / "out")
    for record, line in zip(
        generate_shapes("test"), (tmp_path / "answers.jsonl").read_text().splitlines(), strict=True
    ):
        row = record.load()
        inputs = vision.peer_inputs(
            processor, [asking(None, row["prompt"])], [Image.open(io.BytesIO(row["image"]))], True
        )
        answer = model.generate(**inputs, max_new_tokens=16, do_sample=False)[0, inputs["input_ids"].shape[1] : -1]
        assert processor.decode(answer).strip() == json.loads(line)["completion"].strip()
