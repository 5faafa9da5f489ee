"""Sample answers at each evaluation."""

import json
import signal

import pytest

import tools.generate
from configs.loading import load_config
from horizonlm import Callback
from tests.support import tiny
from tests.support.runs import SftRun, call
from trainers.sft_trainer import SFTTrainer
from trainers.step.learner import Learner

MARKUP = "<script>alert(1)</script> *red*"
KEYS = (
    f"trainer.sample_prompts=['{MARKUP}']",
    "trainer.sample_tokens=4",
    "trainer.eval_interval=2",
    "trainer.max_steps=5",
)


def samples(run):
    return [json.loads(line) for line in (run.folder / "eval_samples.jsonl").read_text().splitlines()]


def test_the_current_weights_answer_into_the_folder_the_report_and_the_trackers(sft, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_DATA_DIR", str(tmp_path))
    rows = [{"question": "up", "answer": "down"}, {"question": "left", "answer": "right"}]
    held_out = f"data.eval_dataset.path={tiny.write_rows(tmp_path / 'held.jsonl', rows)}", "trainer.sample_held_out=1"
    shown = "trainer.report=true", "trainer.tensorboard=true", "trainer.wandb.enabled=true"
    outcome = sft.train(*KEYS, *held_out, *shown, "trainer.checkpoint.interval=2").succeeded()
    assert "has failed" not in outcome.err
    rendered = "<|im_start|>user\nup<|im_end|>\n<|im_start|>assistant\n"
    assert [(line["step"], line["prompt"], line["expected"]) for line in samples(sft)] == [
        (step, *prompt) for step in (0, 2, 4, 5) for prompt in ((MARKUP, None), (rendered, "down"))
    ]
    for step, model in ((0, sft.model), (4, sft.saved(4))):
        answers = call(tools.generate.main, [model, MARKUP, "up", "--max-tokens", 4, "--json"]).succeeded().out
        assert [line["completion"] for line in samples(sft) if line["step"] == step] == [
            json.loads(line)["text"] for line in answers.splitlines()
        ]

    page = (sft.folder / "report.html").read_text()
    assert "<script" not in page
    assert 'rowspan="4" class="notes">&lt;script&gt;' in page
    events = b"".join(file.read_bytes() for file in (sft.folder / "tensorboard").iterdir())
    assert events.count(f"\n\n    {MARKUP}\n\n".encode()) == 4
    tables = [json.loads(file.read_text()) for file in (sft.folder / "wandb").glob("offline-*/files/media/table/*")]
    assert sorted(row[:2] for table in tables for row in table["data"]) == sorted(
        [line["step"], line["prompt"]] for line in samples(sft)
    )


def test_each_sample_is_there_once_however_the_run_ends_and_training_is_as_without(
    sft, tmp_path, monkeypatch, one_device
):
    class Killed(BaseException):
        pass

    class KillAtThree(Callback):
        def after_update(self, run, metrics):
            if run.step == 3:
                raise Killed

    def start():
        return SFTTrainer(load_config(sft.arguments(*KEYS)), callbacks=[KillAtThree()]).train()

    whole, plain = (SftRun(tmp_path / name, sft.model, sft.data) for name in ("whole", "plain"))
    whole.train(*KEYS).succeeded()
    plain.train("trainer.max_steps=5").succeeded()
    assert not (plain.folder / "eval_samples.jsonl").exists()

    with pytest.raises(Killed):  # before any save
        start()
    assert [line["step"] for line in samples(sft)] == [0, 2]
    with monkeypatch.context() as patch:  # a signal arrives during update 2, so its evaluation is passed over
        update = Learner.update

        def signalled(*arguments):
            if (sft.folder / "metrics.jsonl").read_text():
                signal.raise_signal(signal.SIGTERM)
            return update(*arguments)

        patch.setattr(Learner, "update", signalled)
        start()
    assert ([line["step"] for line in samples(sft)], sft.steps("resume")) == ([0], [2])
    with pytest.raises(Killed):
        start()
    sft.train(*KEYS).succeeded()
    assert samples(sft) == samples(whole)
    sft.assert_same_as(plain)


def test_held_out_samples_need_held_out_prompts(sft, tmp_path):
    sft.train("trainer.sample_held_out=2").failed_with("trainer.sample_held_out has no effect without")
    texts = tiny.write_rows(tmp_path / "texts.jsonl", [{"text": "red green"}])
    sft.train("trainer.sample_held_out=2", f"data.eval_dataset.path={texts}").failed_with("mark none")
