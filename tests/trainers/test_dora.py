"""DoRA beside its formula and PEFT: in the step, in the sampler, and in and out of adapters' files."""

import dataclasses
import json

import jax
import numpy as np
import pytest

from configs.schema import LoraConfig
from horizonlm_store.stored_model import open_model
from models.decoder import Decoder
from models.dora import with_gains
from models.dropout import drop
from models.layers.base import Block
from models.sampling.preparation import Preparation
from models.sampling.settings import Sampling
from models.weight_views import DequantizedWeights, ExtendedWeights, MergedWeights
from sharding.platforms import GPU
from tests.support import families, pairs, peer, steps, tiny
from tests.support.runs import export, read_checkpoint, read_tensors
from tests.support.sampling import answered, assert_has_plain_log_probs, engine_for, requests_for
from tests.support.updates import adapter_gradients, assert_same_update
from tests.trainers.test_families_peer import CONVERSATIONS, IN_ORDER, plain_logits, run_on
from tests.trainers.test_step import BASELINE_RULES, as_on_a_gpu
from trainers.step import engine_sizing
from trainers.step.kernel_choice import SamplingKernels
from trainers.step.utilization import Work, necessary_flops

DORA, RATE = "model.lora.dora=true", "trainer.groups.slow.lr=2e-2"
PROJECTIONS = LoraConfig().modules


def one_projection(tiny_model, rate, is_float8=False):
    """Its random weights and inputs, the mask of dropout, and our outputs."""
    shape = open_model(tiny_model).architecture.with_adapters(LoraConfig(rank=4, alpha=6, dropout=rate, dora=True))
    chance, keys = np.random.default_rng(0), np.arange(6, dtype=np.uint32)
    sizes = {"kernel": (32, 48), "lora_a": (32, 4), "lora_b": (4, 48), "lora_magnitude": 48, "bias": 48}
    weights = {name: chance.normal(size=size).astype("f") for name, size in sizes.items()}
    inputs, block = chance.normal(size=(6, 32)).astype("f"), Block(Decoder(shape, is_float8=is_float8).block_config())

    def outputs(weights):
        own = with_gains({f"layers/mlp/up_proj/{name}": each for name, each in weights.items()}, shape, "f", None)
        own = {path.rpartition("/")[2]: each for path, each in own.items()}
        return block.apply({}, "up_proj", own, inputs, keys if rate else None, method="apply_projection")

    return weights, inputs, np.asarray(drop(np.ones_like(inputs), keys, rate, "layers/up_proj")), jax.jit(outputs)


@pytest.mark.parametrize(("rate", "is_float8"), [(0, False), (0.25, False), (0, True), (0.75, True)])
def test_a_projection_follows_the_formula(rate, is_float8, tiny_model):
    weights, inputs, mask, outputs = one_projection(tiny_model, rate, is_float8)
    adapted = weights["kernel"] + 6 / 4 * weights["lora_a"] @ weights["lora_b"]
    change = adapted * weights["lora_magnitude"] / np.linalg.norm(adapted, axis=0) - weights["kernel"]
    expected = inputs @ weights["kernel"] + (inputs * mask) @ change + weights["bias"]
    assert np.linalg.norm(outputs(weights) - expected) < (0.06 if is_float8 else 1e-5) * np.linalg.norm(expected)


def test_it_starts_as_its_base_resumes_exactly_and_merges_by_the_formula(sft, tmp_path):
    keys = DORA, RATE, "model.lora.modules=[q_proj,down_proj]"
    whole, still = (dataclasses.replace(sft, folder=tmp_path / name) for name in ("whole", "still"))
    assert "with DoRA" in whole.train(*keys).succeeded().out
    sft.train(*keys, "trainer.max_steps=2").succeeded()
    sft.train(*keys[1:]).succeeded()
    sft.assert_same_as(whole)
    still.train(*keys, "trainer.groups.slow.lr=0", "trainer.max_steps=1").succeeded()
    first = read_checkpoint(still.saved(1, "resume"))
    norms = np.linalg.norm(first["params/layers/mlp/down_proj/kernel"], axis=1)
    np.testing.assert_allclose(first["params/layers/mlp/down_proj/lora_magnitude"], norms, rtol=1e-6)

    export(sft.folder, tmp_path / "merged").succeeded()
    export(sft.folder, tmp_path / "adapter", "--adapter").succeeded()
    export(tmp_path / "adapter", tmp_path / "again").succeeded()
    assert json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())["use_dora"]
    merged, adapter, again = (read_tensors(tmp_path / name) for name in ("merged", "adapter", "again"))
    for name, expected in read_tensors(sft.model).items():
        if name.endswith(("q_proj.weight", "down_proj.weight")):
            a, b, lengths = (
                adapter[f"base_model.model.{name[:-7]}.lora_{leaf}"]
                for leaf in ("A.weight", "B.weight", "magnitude_vector")
            )
            assert np.abs(lengths - np.linalg.norm(expected, axis=1)).max() > 0.02
            expected = expected + 2 * b @ a
            expected *= (lengths / np.linalg.norm(expected, axis=1))[:, None]
        for found in (merged, again):
            np.testing.assert_allclose(found[name], expected, atol=1e-6, err_msg=name)


def test_a_kernel_cannot_be_trained_under_it(sft):
    sft.train(DORA, "model.lora.also_train=[o_proj]").failed_with("o_proj/kernel", "DoRA", "model.lora.modules")


def test_dropout_adds_two_products_with_each_kernel_to_the_flops(tiny_model):
    shape, work = open_model(tiny_model).architecture, Work(100, 50, 1000, 128)
    lora, dora, dropping = (
        necessary_flops(work, steps.layout_of(shape, "model.lora.modules=[up_proj]", *keys, devices=1))
        for keys in ([], [DORA], [DORA, "model.lora.dropout=0.1"])
    )
    assert dora == lora
    assert dropping - dora == 2 * 2 * 100 * shape.parameters["layers/mlp/up_proj/kernel"].size


@pytest.mark.long
@pytest.mark.parametrize("keys", [[], ["model.lora.dropout=0.25"], ["model.quantize=int8"]])
def test_packing_recomputation_and_mesh_do_not_change_it(keys, tmp_path):
    folder = tiny.write_model(tmp_path / "model", head_dim=32, intermediate_size=128)
    expected, mesh = adapter_gradients(folder, DORA, *keys), "mesh={sequence_axis_size:2,tensor_axis_size:2}"
    assert_same_update(adapter_gradients(folder, DORA, *keys, mesh, devices=8, plan=(160, "layer", 40)), expected)
    assert_same_update(adapter_gradients(folder, DORA, *keys, BASELINE_RULES, devices=2), expected)
    on_gpus = adapter_gradients(folder, DORA, *keys, "mesh.tensor_axis_size=2", **as_on_a_gpu("none", 2))
    assert_same_update(on_gpus, expected)


class Arrays(dict):
    types, outer_axes = property(lambda self: {p: jax.typeof(a) for p, a in self.items()}), {}

    def read(self, path, index):
        return self[path][index]


def adapted_and_merged(folder, quantization=None):
    """Random DoRA on a model, and the plain model that NumPy merges from it."""
    stored, chance = open_model(folder), np.random.default_rng(0)
    shape = dataclasses.replace(stored.architecture, quantization=quantization)
    shape = shape.with_adapters(LoraConfig(rank=2, dora=True))

    def read_all(weights):
        return {path: weights.read(path, (slice(None),) * each.ndim) for path, each in weights.types.items()}

    params = Arrays(read_all(ExtendedWeights(stored.weights(), shape, 0)))
    for path, spec in shape.parameters.items():
        if path.endswith(("lora_b", "lora_magnitude")):
            params[path] = chance.normal(*((0, 0.02) if "lora_b" in path else (1, 0.1)), spec.shape).astype("f")
    merged = MergedWeights(DequantizedWeights(params, shape, np.float32), shape.unquantized)
    return shape, dict(params), (Decoder(stored.architecture), read_all(merged))


@pytest.mark.long
@pytest.mark.parametrize("kernel", ["loop", "mosaic"])
@pytest.mark.parametrize("name", ["qwen3_5_moe", "gpt_oss"])
def test_a_mixture_on_a_mesh_has_the_loss_and_the_magnitudes_gradients_of_its_merge(name, kernel, tmp_path):
    shape, params, merged = adapted_and_merged(families.write_model(tmp_path, name))
    loss, of_merge = steps.plain_loss_and_gradients(*merged)
    plain = steps.plain_loss_and_gradients(Decoder(shape), params)
    assert plain[0] == pytest.approx(float(loss), rel=1e-5)
    for path in shape.magnitudes:  # A merged column is its magnitude times a fixed direction.
        own = path.replace("lora_magnitude", "kernel")
        expected = (of_merge[own] * merged[1][own]).sum(axis=-2) / params[path]
        steps.assert_same_gradients({path: plain[1][path]}, {path: expected})
    mesh, platform = "mesh={expert_axis_size:2,tensor_axis_size:2}", dataclasses.replace(GPU, expert_kernel=kernel)
    layout = steps.layout_of(shape, DORA, mesh, devices=4, platform=platform)
    steps.assert_equals_plain_sequences(layout, params, plain)


@pytest.mark.long
@pytest.mark.parametrize("step", range(4), ids=["as stored", "gathered", "dequantised", "merged"])
@pytest.mark.parametrize(("kernel", "quantization"), [("loop", "int8"), ("mosaic", None)])
def test_every_preparation_samples_from_the_merge(step, kernel, quantization, tmp_path, monkeypatch):
    shape, params, merged = adapted_and_merged(families.write_model(tmp_path, "qwen3_moe"), quantization)
    key = f"model.quantize={quantization}" if quantization else "mesh.tensor_axis_size=2"
    layout = steps.layout_of(shape, DORA, key, devices=2, platform=GPU)
    chosen = Preparation(shape, layout.compute_params, layout.compute_dtype).steps()[step]
    monkeypatch.setattr(engine_sizing, "_preparation", lambda *_: chosen)
    engine = engine_for(layout, params, [], settings := Sampling(4, 1.0), kernels=SamplingKernels(experts=kernel))
    assert_has_plain_log_probs(*merged, answered(engine, requests_for(families.PROMPTS, settings)))


@pytest.mark.long
@pytest.mark.parametrize("keys", [[], ["model.compute_dtype=bfloat16", "model.quantize=nf4"], ["model.fp8=true"]])
def test_the_reference_is_the_base_and_the_model_starts_there(keys, tiny_model, tmp_path):
    run = pairs.DpoRun(tmp_path / "run", tiny_model, tiny.write_rows(tmp_path / "pairs.jsonl", pairs.rows(12)))
    run.train(DORA, RATE, *keys).succeeded()
    assert run.column("loss")[0] == pytest.approx(np.log(2), rel=1e-4)
    assert run.column("loss")[-1] != pytest.approx(np.log(2), rel=1e-3)


@pytest.mark.long
def test_peft_cannot_take_it_on_experts(tmp_path):
    run = run_on(families.write_model(tmp_path / "model", "mixtral"), tmp_path)
    run.train(DORA, RATE, "trainer.max_steps=1").succeeded()
    export(run.folder, tmp_path / "adapter", "--adapter").failed_with("DoRA on its experts", "model.lora.modules")
    export(run.folder, tmp_path / "merged").succeeded()


def dora_of_peft(base, folder, **keys):
    import peft
    import torch

    torch.manual_seed(0)
    keys = {"r": 4, "lora_alpha": 2, "target_modules": PROJECTIONS, "init_lora_weights": False} | keys
    model = peft.get_peft_model(peer.load(base), peft.LoraConfig(task_type="CAUSAL_LM", use_dora=True, **keys))
    for name, parameter in model.named_parameters():
        if "magnitude" in name:
            parameter.data *= 0.7 + 0.6 * torch.rand_like(parameter)
    model.save_pretrained(folder)
    return model


@pytest.mark.peer
def test_a_projection_with_dropout_has_the_gradients_of_peft(tiny_model):
    import peft
    import torch

    weights, inputs, mask, outputs = one_projection(tiny_model, 0.25)
    config = peft.LoraConfig(r=4, lora_alpha=6, lora_dropout=0.25, use_dora=True, target_modules=["0"])
    model = peft.get_peft_model(torch.nn.Sequential(torch.nn.Linear(32, 48)), config).train()
    theirs = dict(zip(["kernel", "bias", "lora_a", "lora_b", "lora_magnitude"], model.parameters(), strict=True))
    for name, parameter in theirs.items():
        parameter.data = torch.tensor(weights[name].T)
    model.base_model.model[0].lora_dropout["default"].forward = lambda rows: rows * torch.tensor(mask)
    model(torch.tensor(inputs)).square().sum().backward()
    found = jax.grad(lambda weights: (outputs(weights) ** 2).sum())(weights)
    expected = {name: each.grad.numpy().T for name, each in theirs.items() if name.startswith("lora")}
    steps.assert_same_gradients({name: found[name] for name in expected}, expected)


@pytest.mark.peer
@pytest.mark.long_except("qwen2-keys0")
@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("qwen2", {}),
        ("gemma4", {"layers_to_transform": [1, 4]}),
        ("qwen3_5", {"target_modules": ["q_proj", "v_proj", "down_proj"]}),
    ],
)
def test_loss_and_gradients_are_those_of_peft_which_loads_the_result(name, keys, tmp_path):
    """With plain SGD, each tensor's change is its gradient. What the adapter lacked stays without effect."""
    import peft
    import torch

    base = tmp_path / "base"
    tiny.write_model(base, **tiny.VARIANTS[name]) if name == "qwen2" else families.write_model(base, name)
    model, run = dora_of_peft(base, tmp_path / "first", **keys), run_on(tmp_path / "first", tmp_path)
    sgd = "~trainer.groups.slow", "trainer.groups.all={_target_:optax.sgd,lr:0.1}", "trainer.max_grad_norm=null"
    sizes = "data.collator.max_length=192", "trainer.micro_batch_tokens=384", "trainer.max_steps=1"
    run.train("model.lora={}", *sgd, *IN_ORDER, *sizes).succeeded()
    terms = []
    for messages in CONVERSATIONS[:2]:
        tokens, is_target = map(torch.tensor, tiny.spell_out(messages))
        logits = model(tokens[None]).logits[0, :-1]
        terms.append(torch.nn.functional.cross_entropy(logits, tokens[1:], reduction="none")[is_target[1:]])
    (loss := torch.cat(terms).mean()).backward()
    assert run.column("loss")[0] == pytest.approx(loss.item(), rel=1e-5)
    torch.optim.SGD(model.parameters(), 0.1).step()

    export(run.folder, tmp_path / "next", "--adapter").succeeded()
    before, after = read_tensors(tmp_path / "first"), read_tensors(tmp_path / "next")
    for key, tensor in peft.get_peft_model_state_dict(model).items():
        change = tensor.numpy() - before[key]
        np.testing.assert_allclose(after[key] - before[key], change, atol=2e-3 * np.abs(change).max(), err_msg=key)
    for found in (
        plain_logits(run.folder),
        families.logits(peft.PeftModel.from_pretrained(peer.load(base), tmp_path / "next")),
    ):
        np.testing.assert_allclose(found, families.logits(model), atol=2e-3)


@pytest.mark.peer
@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "modules"),
    [("phi3", "q_proj,v_proj,up_proj"), ("qwen3_5", "k_proj,o_proj"), ("qwen3_next", "k_proj"), ("gpt_oss", "o_proj")],
)
def test_fused_projections_and_mixtures_go_out_and_come_in(name, modules, tmp_path):
    from peft import PeftModel

    run = run_on(families.write_model(tmp_path / "model", name), tmp_path)
    run.train(DORA, RATE, f"model.lora.modules=[{modules}]", "trainer.max_steps=2").succeeded()
    export(run.folder, tmp_path / "ours", "--adapter").succeeded()
    loaded = PeftModel.from_pretrained(peer.load(run.model), tmp_path / "ours")
    expected = plain_logits(run.folder)
    assert np.abs(plain_logits(run.model) - expected).max() > 0.1
    np.testing.assert_allclose(families.logits(loaded), expected, atol=2e-3)
    theirs = dora_of_peft(run.model, tmp_path / "theirs", target_modules=loaded.peft_config["default"].target_modules)
    np.testing.assert_allclose(plain_logits(tmp_path / "theirs"), families.logits(theirs), atol=2e-3)
