"""Training on images. The expected log-probabilities were stored from transformers."""

import functools
import json
import shutil
import signal

import numpy as np
import pytest

from models.vision.tiles import lane_tokens
from tests.support import jobs, vision
from tests.support.runs import export, read_checkpoint, read_tensors
from tests.support.vision import ROWS, SGD, ImageRun
from trainers.sft_trainer import SFTTrainer
from trainers.step import image_encoder
from trainers.step.learner import Learner

EVERY_UPDATE = "trainer.checkpoint.interval=1", "trainer.checkpoint.resume_interval=1"


@pytest.fixture
def name():
    return "idefics3"


@pytest.fixture
def run(tmp_path, name):
    return ImageRun.within(tmp_path, name)


@pytest.fixture
def encoded(monkeypatch):
    """The names of the images that go through a tower, once for each time."""
    names, encode = [], image_encoder.ImageEncoder._encode

    def noting(self, pictures, weights):
        names.extend(picture.name.rpartition("/")[2] for picture in pictures)
        return encode(self, pictures, weights)

    monkeypatch.setattr(image_encoder.ImageEncoder, "_encode", noting)
    return names


def expected_loss(name):
    return -np.concatenate(vision.stored(name)["log_probs"]).mean()


def changed_tensors(run, tmp_path):
    export(run.folder, tmp_path / "export", "--overwrite").succeeded()
    before, after = read_tensors(run.model), read_tensors(tmp_path / "export")
    assert before.keys() == after.keys()
    return {name for name in before if not np.array_equal(before[name], after[name])}


@pytest.mark.parametrize("name", vision.CONFIGS)
@pytest.mark.long_except("qwen3_5", "gemma3", "gemma4_large")
def test_packed_examples_have_transformers_loss_and_do_not_see_each_others_images(run, name, monkeypatch):
    """This covers positions after packing, token types, later images, and an image that is longer than the window."""
    seen, update = [], Learner.update

    def by_example(self, predictions):
        losses = predictions.sum_by_answer(predictions.scores().nll)[:4, 0]
        return {"loss": losses.sum(), "divisor": predictions.targets.weights.sum(), "each": losses}

    def noting(self, batches, *rest, **keys):
        seen.append((batches, self.evaluate(batches)["each"]))
        return update(self, batches, *rest, **keys)

    monkeypatch.setattr(SFTTrainer, "row_sums", by_example)
    monkeypatch.setattr(Learner, "update", noting)
    run.train().succeeded()
    vision.noise(*vision.SIZES["small.png"], seed=1).save(run.data.with_name("small.png"))
    run.sibling("other").train().succeeded()

    ((batch,), before), (_, after) = seen
    assert batch.segments.max() == len(ROWS)
    assert sorted(before) == pytest.approx(sorted(-sum(each) for each in vision.stored(name)["log_probs"]), rel=1e-5)
    (changed,) = np.flatnonzero(before != after)
    assert before[changed] == pytest.approx(-sum(vision.stored(name)["log_probs"][2]), rel=1e-5)


@pytest.mark.parametrize("name", ["idefics3", "qwen3_5", "gemma3", "gemma4", "gemma4_large"])
@pytest.mark.long_except("qwen3_5")
def test_8_devices_give_the_update_of_one(run, name):
    keys, sharded = (*SGD, "model.train_vision=all"), run.sibling("sharded")
    run.train(*keys).succeeded()
    tensor = 1 if name == "gemma4_large" else 2  # Its full layers have one key head.
    mesh = "mesh.sequence_axis_size=2", f"mesh.tensor_axis_size={tensor}", "trainer.micro_batch_tokens=256"
    sharded.train(*keys, *mesh, devices=8).succeeded()

    assert sharded.column("loss") == pytest.approx([expected_loss(name)], rel=1e-5)
    found, expected = read_checkpoint(sharded.saved(1)), read_checkpoint(run.saved(1))
    for path, array in expected.items():
        np.testing.assert_allclose(found[path], array, atol=1e-3, err_msg=path)
    assert sharded.column("grad_norm") == pytest.approx(run.column("grad_norm"), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("mesh", ["mesh.data_axis_size=2", "mesh.sequence_axis_size=2"], ids=["data", "sequence"])
@pytest.mark.long_except("data")
def test_two_hosts_give_the_updates_of_one(run, mesh):
    keys, alone = (*SGD, "model.train_vision=all", "trainer.max_steps=2"), run.sibling("alone")
    alone.train(*keys).succeeded()
    jobs.train(run, 2, *keys, mesh)
    for column in ("loss", "grad_norm"):
        assert run.column(column) == pytest.approx(alone.column(column), rel=1e-3)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("name", ["qwen3_5"])
def test_two_hosts_sample_and_train_as_one_does(run):
    keys, alone = (*vision.grpo_keys(run), "model.train_vision=projector", "trainer.max_steps=2"), run.sibling("alone")
    alone.train(*keys).succeeded()
    jobs.train(run, 2, *keys)
    assert run.column("reward") == alone.column("reward")
    assert run.column("grad_norm") == pytest.approx(alone.column("grad_norm"), rel=1e-3)


def test_the_tower_is_frozen_unless_asked_for(run, encoded, tmp_path):
    assert "vision tower frozen" in run.train("trainer.max_steps=2").succeeded().out
    assert run.column("loss")[0] == pytest.approx(expected_loss("idefics3"), rel=1e-5)
    assert not any("vision_model" in each or "connector" in each for each in changed_tensors(run, tmp_path))
    assert sorted(encoded) == sorted(vision.SIZES)  # The second epoch remembers them.

    (both := run.sibling("both")).train(
        "model.train_vision=projector", "model.lora.rank=2", "trainer.max_steps=2"
    ).succeeded()
    outside = {each for each in changed_tensors(both, tmp_path) if not each.endswith("_proj.weight")}
    assert outside == {"model.connector.modality_projection.proj.weight"}
    assert len(encoded) == 3 * len(vision.SIZES)
    export(both.folder, tmp_path / "adapter", "--adapter").failed_with("model.train_vision", "would lose")


@pytest.mark.long
def test_the_projector_alone_can_be_trained_and_a_later_run_on_text_keeps_it(run, tmp_path):
    run.train(*SGD, "model.train_vision=projector", "trainer.frozen=['^(?!projector)']").succeeded()
    projector = "model.connector.modality_projection.proj.weight"
    assert changed_tensors(run, tmp_path) == {projector}
    trained = read_tensors(tmp_path / "export")[projector]

    later = ImageRun(tmp_path / "later", run.folder, vision.write_data(tmp_path / "text", [ROWS[1]]))
    later.train().succeeded()
    assert not any("projector" in path for path in read_checkpoint(later.saved(1)))
    export(later.folder, tmp_path / "last").succeeded()
    np.testing.assert_array_equal(read_tensors(tmp_path / "last")[projector], trained)


@pytest.mark.parametrize(
    "keys",
    [
        ("recipe=dpo",),
        ("recipe=kto",),
        ("recipe=dpo", "trainer.precompute_ref_log_probs=true"),
        ("recipe=dpo", "model.lora.rank=2", "model.quantize=int8"),
    ],
    ids=["dpo", "kto", "precomputed", "qlora"],
)
@pytest.mark.long_except("kto", "precomputed")
def test_a_pairs_images_are_encoded_once_for_both_answers_and_the_reference(run, keys, encoded):
    rows = [ROWS[0], ROWS[3], ROWS[1], ROWS[2]]  # The first two differ only in their image.
    vision.noise(*vision.SIZES["wide.png"], seed=1).save(run.data.with_name("twin.png"))
    vision.write_data(run.data.parent, map(vision.as_pair, [*rows, ROWS[0] | {"images": ["twin.png"]}]))
    run.train(*keys, "trainer.global_batch_size=5").succeeded()

    assert run.column("rewards/chosen") == pytest.approx([0], abs=1e-5)
    assert len(encoded) == 5 * (1 + ("trainer.precompute_ref_log_probs=true" in keys))
    stored = [sum(each) for each in vision.stored("idefics3")["log_probs"]]
    assert run.column("logps/chosen") == pytest.approx([(sum(stored) + stored[0]) / 5], rel=0.02)


@pytest.mark.parametrize("name", ["qwen3_5"])
def test_grpo_encodes_a_prompts_images_once_and_resumes_between_two_updates_on_them(run, encoded, tmp_path):
    keys = *vision.grpo_keys(run), "trainer.num_iterations=2", "trainer.global_batch_size=2", "trainer.beta=0.1"
    (whole := run.sibling("whole")).train(
        *keys, *EVERY_UPDATE, "trainer.max_steps=4", "trainer.report=true"
    ).succeeded()
    assert sorted(encoded) == sorted(vision.SIZES)
    assert '<img src="data:image/jpeg;base64,' in (whole.folder / "report.html").read_text()

    run.train(*keys, *EVERY_UPDATE, "trainer.max_steps=3").succeeded()
    assert run.metadata(3, "resume")["progress"]["source_state"]["rows_from"]
    run.train(*keys, *EVERY_UPDATE, "trainer.max_steps=4").succeeded()
    run.assert_same_as(whole)


def test_a_changed_image_is_noticed_at_a_resume(run, tmp_path):
    run.train().succeeded()
    moved = ImageRun(run.folder, run.model, shutil.copytree(run.data.parent, tmp_path / "moved") / run.data.name)
    moved.train("trainer.max_steps=2").succeeded()
    vision.noise(*vision.SIZES["tall.png"], seed=1).save(moved.data.with_name("tall.png"))
    moved.train("trainer.max_steps=3").failed_with("the images:", "accept_changes")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_5"])
def test_a_killed_run_whose_workers_decode_resumes_to_the_bit(run):
    keys = "trainer.max_steps=30", "trainer.global_batch_size=3", "data.shuffle=true", "model.train_vision=all"
    keys, whole = (*keys, "trainer.checkpoint.resume_interval=4"), run.sibling("whole")
    with whole.process(*keys) as process:
        jobs.outcomes([process])[0].succeeded()
    with run.process(*keys, "data.workers=2") as process:
        while not run.steps("resume"):
            run.wait_for_step(5, process)
        process.send_signal(signal.SIGKILL)
    assert run.steps("resume")[-1] < 30
    with run.process(*keys) as process:
        jobs.outcomes([process])[0].succeeded()
    run.assert_same_as(whole)


def test_a_run_on_text_loads_no_tower_and_stops_at_an_image_that_it_did_not_foresee(run):
    vision.write_data(run.data.parent, [ROWS[1]] * 1000 + [ROWS[0]] * 4)
    keys = "data.dataset.streaming=true", "data.skip_batches=249", "data.collator.max_length=128", "trainer.max_steps=2"
    run.train(*keys).failed_with("line 1001 has an image", "model.images=true")
    assert not any("vision" in path for path in read_checkpoint(run.saved(1, "resume")))
    run.train(*keys, "model.images=true", "trainer.checkpoint.accept_changes=true").succeeded()
    assert run.column("step") == [1, 2]


def test_rows_with_the_same_text_and_other_images_are_no_copies_of_held_out_ones(run):
    held_out = vision.write_data(run.data.parent.with_name("test"), [ROWS[0]])
    outcome = run.train(
        f"data.eval_dataset.path={held_out}",
        "trainer.sample_held_out=1",
        "trainer.sample_tokens=2",
        "trainer.report=true",
    ).succeeded()

    assert "1 rows were left out of training" in outcome.out + outcome.err
    assert run.column("target_count") == [sum(map(len, vision.stored("idefics3")["log_probs"][1:]))]
    (sample, *_) = map(json.loads, (run.folder / "eval_samples.jsonl").read_text().splitlines())
    assert "wide.png, 45 x 18, 12 tokens in 3 tiles⟧" in sample["prompt"]
    assert f'<img src="{sample["images"][0]}"' in (run.folder / "report.html").read_text()


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (["recipe=pretrain"], "PretrainTrainer trains only on text"),
        (["model.images=false"], "needs a vision-language model"),
        (["data.collator.image_processor={do_image_spliting:false}"], "do_image_splitting"),
        (["data.collator.image_processor={max_image_size:{longest_edge:32}}"], "do not suit the tower"),
        (["data.collator.chat_template=none"], "needs a conversation and a chat template"),
    ],
)
def test_what_cannot_train_on_the_images_is_refused(run, keys, cause):
    run.train(*keys).failed_with(cause)


def test_keys_for_images_are_refused_where_they_would_have_no_effect(run, tiny_model):
    vision.write_data(run.data.parent, [ROWS[1]])
    run.train("model.train_vision=all").failed_with("none was found in the data")
    run.train("+data.collator.image_processor.do_normalize=false").failed_with("none was found in the data")
    run.train(f"initialization={tiny_model}", "model.train_vision=all").failed_with("has no vision tower")


def test_images_of_any_size_take_a_bounded_number_of_shapes():
    from models.vision.qwen3_5 import QwenTower

    lengths = list(
        map(functools.partial(lane_tokens, QwenTower(type="qwen3_5")), sizes := np.arange(1, 16385).tolist())
    )
    assert len(set(lengths)) == 32
    assert all(size <= length < max(size + 32, 1.25 * size) for size, length in zip(sizes, lengths, strict=True))
