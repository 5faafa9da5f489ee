"""What objectives and families to come build on, at the learner and against formulas on unpacked examples."""

import dataclasses
import json
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from collators.examples import Example
from collators.packing import pack
from collators.preference import pair_example
from configs.loading import load_config
from configs.schema import RopeConfig
from models.architecture import Architecture
from models.attention.backends import BACKENDS, backend_for
from models.attention.layout import TokenLayout
from models.decoder import Decoder
from models.families import AttentionSpec, family_named
from models.generation import Sampling, generate
from sharding.mesh import count_rows, make_mesh
from sharding.platforms import CPU, GPU
from tests.support import tiny
from tests.support.models import load_folder
from tests.support.runs import ROOT, assert_same_arrays, export, read_tensors
from trainers.step.companion import Companion
from trainers.step.forward import Plan
from trainers.step.layout import shardings_of
from trainers.step.learner import Learner
from trainers.step.programs import Programs
from trainers.step.state import StateLayout, TrainState

SHAPE = Architecture(64, 32, 48, 2, num_attention_heads=4, num_key_value_heads=2, head_dim=8)
TOKENS = np.random.default_rng(0).integers(0, 64, (3, 20))


def random_params(architecture, seed):
    rng = np.random.default_rng(seed)
    return {
        path: np.float32(rng.normal(s.role == "scale", 0.2, s.shape)) for path, s in architecture.parameters.items()
    }


def update(row_sums, examples, *overrides, shape=SHAPE, devices=1, platform=CPU, companions=None, extras=()):
    """The mean loss and its gradients."""
    given = ["name=sft", "initialization=unused", "data.dataset.path=unused", "model.compute_dtype=float32"]
    config = load_config([*given, *overrides])
    mesh, platform = make_mesh(config.mesh, jax.devices()[:devices]), platform.on(jax.devices()[0])
    layout = StateLayout.from_config(config, shape, mesh, companions, platform)

    def placed(types, architecture, seed):
        return jax.device_put({path: random_params(architecture, seed)[path] for path in types}, shardings_of(types))

    params = placed(layout.params, shape, 0)
    theirs = {name: placed(each.own, each.model.architecture, 1) for name, each in layout.companions.items()}
    programs = Programs(layout, row_sums, backend_for("blockwise", platform), Plan(64, "none", 12), extras)
    learner = Learner(programs, TrainState(params, layout.initial_optimizer_state(params), theirs))
    sums = learner.update(pack(examples, count_rows(mesh), 64), {"slow": 0.0}, None).sums
    return sums["loss"], {path: np.asarray(total)[0] for path, total in learner.gradient_sums.items()}


def assert_follows(found, formula, shape=SHAPE):
    loss, gradients = jax.jit(jax.value_and_grad(formula))(random_params(shape, 0))
    assert found[0] == pytest.approx(float(loss), rel=1e-5)
    for path, gradient in found[1].items():
        np.testing.assert_allclose(gradient, gradients[path][-len(gradient) :], rtol=1e-3, atol=1e-4, err_msg=path)


def logits_of(shape, params, tokens=TOKENS):
    return Decoder(shape, attention=BACKENDS["plain"])(params, tokens)[:, :-1]


def picked(logits, tokens=TOKENS):
    return jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[:, 1:, None], axis=-1)[..., 0]


def whole_sequences():
    return [Example.from_sequence(tokens, np.ones(20), np.zeros(20, int)) for tokens in TOKENS]


def test_a_teacher_of_another_shape_a_temperature_and_extras_on_a_mesh():
    teacher = dataclasses.replace(SHAPE, hidden_size=16, model_type="qwen3", tie_word_embeddings=True)
    advantages = np.random.default_rng(1).normal(size=(3, 19))
    examples = [
        example._replace(targets=example.targets._replace(extras={"advantage": own}))
        for example, own in zip(whole_sequences(), advantages, strict=True)
    ]

    def divergence(ours, theirs):
        return (jax.nn.softmax(ours) * (jax.nn.log_softmax(ours) - jax.nn.log_softmax(theirs))).sum(axis=-1)

    def row_sums(predictions):
        warm, capped = predictions.with_logits(lambda x: x / 2), predictions.with_logits(jnp.tanh)
        kl = warm.map_logits(divergence, beside=[predictions.teacher.with_logits(lambda x: x / 3)])
        loss = kl.sum() + (warm.scores().nll * predictions.targets.extras["advantage"]).sum()
        return {"loss": loss + capped.weighted_nll()[0], "divisor": 1.0}

    def formula(params):
        ours, theirs = logits_of(SHAPE, params), logits_of(teacher, random_params(teacher, 1))
        return divergence(ours / 2, theirs / 3).sum() - (picked(ours / 2) * advantages + picked(jnp.tanh(ours))).sum()

    options = {"companions": {"teacher": Companion(architecture=teacher)}, "extras": ("advantage",)}
    assert_follows(update(row_sums, examples, "mesh.sequence_axis_size=2", devices=4, **options), formula)


def test_sums_by_answer_for_three_answers_to_one_prompt():
    prompt, answers = TOKENS[0, :8], TOKENS[:, 8:]
    sequences = np.concatenate([np.tile(prompt, (3, 1)), answers], axis=1)
    example = pair_example(prompt, [(answer, np.ones(12, bool)) for answer in answers])

    def row_sums(predictions):
        by_answer = predictions.sum_by_answer(predictions.scores().nll, answers=3)
        return {"loss": ((by_answer @ jnp.array([1.0, -2.0, 0.5])) ** 2).sum(), "divisor": 1.0}

    def formula(params):
        return (
            picked(logits_of(SHAPE, params, sequences), sequences)[:, 7:].sum(axis=1) @ jnp.array([1, -2, 0.5])
        ) ** 2

    loss, gradients = update(row_sums, [example])
    assert_follows((loss / 100, jax.tree.map(lambda each: each / 100, gradients)), lambda params: formula(params) / 100)


LOCAL, GLOBAL = AttentionSpec(0.2, 5, RopeConfig(theta=100)), AttentionSpec(0.5, None, RopeConfig())
PATTERNED = dataclasses.replace(SHAPE, num_hidden_layers=7, model_type="mistral")


@pytest.fixture
def change_family(monkeypatch):
    def change(name, **changes):
        family = dataclasses.replace(family_named(name), **changes)
        monkeypatch.setattr(sys.modules[f"models.families.{name}"], "FAMILY", family)

    return change


def layer_by_layer(params, tokens=TOKENS):
    """Each layer as that of a plain model with its kind's window and rotation, and the scale in its queries."""
    hidden = params["embed_tokens/embedding"][tokens]
    for index in range(7):
        kind = GLOBAL if index % 3 == 2 else LOCAL
        model = Decoder(dataclasses.replace(SHAPE, rope=kind.rope), attention=BACKENDS["plain"])
        weights = {path: params[path][index] for path in PATTERNED.stacks}
        weights["layers/self_attn/q_proj/kernel"] *= kind.scale * 8**0.5
        (context,) = model.contexts(TokenLayout.unpacked(*tokens.shape).within_window(kind.window))
        hidden = model.layer(weights, hidden, context)
    return model.final_norm(params, hidden) @ params["lm_head/kernel"]


@pytest.mark.parametrize(
    ("platform", "overrides"),
    [(CPU, []), (CPU, ["trainer.trained_layers={which:last,count:5}", "trainer.frozen=[embed]"]), (GPU, [])],
)
def test_layers_of_several_kinds_run_in_periods_with_a_rest(change_family, platform, overrides):
    change_family("mistral", layer_pattern=lambda _: (LOCAL, LOCAL, GLOBAL))

    def row_sums(predictions):
        return {"loss": predictions.weighted_nll()[0], "divisor": 1.0}

    found = update(row_sums, whole_sequences(), *overrides, shape=PATTERNED, platform=platform)
    assert_follows(found, lambda params: -picked(layer_by_layer(params)[:, :-1]).sum(), PATTERNED)


def test_generation_follows_the_pattern_too(change_family):
    change_family("mistral", layer_pattern=lambda _: (LOCAL, LOCAL, GLOBAL))
    params = random_params(PATTERNED, 0)
    (answer,) = generate(Decoder(PATTERNED), params, [TOKENS[0, :9].tolist()], [], Sampling(8))
    whole = np.array([[*TOKENS[0, :9], *answer]])
    assert jax.jit(layer_by_layer)(params, whole)[0, 8:-1].argmax(axis=-1).tolist() == answer


def test_fused_tensors_are_split_on_reading_and_joined_on_writing(change_family, tmp_path):
    folder = tiny.write_model(tmp_path / "model", **tiny.VARIANTS["qwen2"])
    expected, tensors = load_folder(folder)[1], load_file(folder / "model.safetensors")
    for name in [name for name in tensors if "q_proj" in name]:
        parts = [tensors.pop(name.replace("q_proj", f"{letter}_proj")) for letter in "qkv"]
        tensors[name.replace("q_proj", "qkv_proj")] = np.concatenate(parts)
    save_file(tensors, folder / "model.safetensors")
    change_family("qwen2", stored_modules={"self_attn.qkv_proj": tuple(f"self_attn.{x}_proj" for x in "qkv")})
    assert_same_arrays(load_folder(folder)[1], expected)
    export(folder, tmp_path / "out").succeeded()
    assert_same_arrays(read_tensors(tmp_path / "out"), tensors)


GENERAL = "trainers/step trainers/training trainers/inputs trainers/storage configs/schema collators/packing.py models"


def test_no_general_file_names_an_objective_or_a_family():
    files = [file for name in GENERAL.split() for file in (ROOT / name).rglob("*.py") or []]
    files += [ROOT / "collators" / name for name in ("packing.py", "examples.py", "pipeline.py")]
    own = {"families", "llama.py"}  # the second keeps a released `_target_`
    names = re.compile(r"\bdpo|horizon(?!lm)|episode|llama(?!3)|mistral|qwen|ref_model", re.IGNORECASE)
    assert len(files) > 80
    assert [str(file) for file in files if not own & set(file.parts) and names.search(file.read_text())] == []


def test_a_released_config_keeps_its_attributes_and_hands_no_default_to_another_objective(tmp_path):
    stored = ROOT / "tests/fixtures/released_runs/lora/resume/000000000002/metadata.json"
    config = load_config([f"recipe={stored}"])
    assert json.loads(stored.read_text())["config"]["trainer"]["beta"] == config.trainer.beta == 0.1
    assert (config.trainer.has_reference, config.data.collator.cluster_length) == (False, 1)
    assert "beta" not in config.to_dict()["trainer"]

    class Own(sys.modules["trainers.sft_trainer"].SFTTrainer):
        class Keys(type(config.trainer)):
            beta: float = 0.0

    assert load_config([f"recipe={stored}"], trainer=Own).trainer.beta == 0
    assert load_config([f"recipe={stored}", "trainer.beta=0.1"], trainer=Own).trainer.beta == 0.1
