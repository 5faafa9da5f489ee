"""Each tiny vision-language model against transformers with its processor, and against PEFT."""

import json

import jax
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

import tools.preview
from horizonlm import Sampler, Sampling, open_model
from models.decoder import Decoder
from models.vision.placement import ImageInputs
from tests.support import vision
from tests.support.runs import call, export, read_tensors
from tests.support.vision import ROWS, SGD, ImageRun
from trainers.step.image_encoder import ImageEncoder

pytestmark = pytest.mark.peer
every_model = pytest.mark.parametrize("name", vision.CONFIGS)


@pytest.fixture
def run(tmp_path, name):
    return ImageRun.within(tmp_path, name)


def images_of(row, run):
    return [Image.open(run.data.parent / each) for each in row.get("images", [])]


def peer_loss(folder, run):
    import torch

    model, processor = vision.load(folder), vision.processor_of(folder)
    return model, -torch.cat([vision.peer_log_probs(model, processor, row, run.data.parent) for row in ROWS]).mean()


@every_model
@pytest.mark.long_except("idefics3", "qwen3_5", "gemma3", "gemma4", "gemma4_large")
def test_token_ids_logits_and_greedy_answers_are_those_of_transformers(run):
    import torch

    model, processor, sampler = vision.load(run.model), vision.processor_of(run.model), Sampler(open_model(run.model))
    shown = call(tools.preview.main, [*run.arguments(), "--json"]).succeeded().out.splitlines()
    prompts, answers = [], []
    for row, line in zip(ROWS, shown, strict=True):
        whole = vision.peer_inputs(processor, row["messages"], images_of(row, run))
        ours, theirs = json.loads(line)["input_ids"], whole["input_ids"][0].tolist()
        assert ours in (theirs, theirs[:-1])  # A line break may follow the last target.

        inputs = vision.peer_inputs(processor, row["messages"][:1], images_of(row, run), is_prompt=True)
        prompts.append(sampler.prompt(row["messages"][:1], images=images_of(row, run)))
        assert prompts[-1][0] == inputs["input_ids"][0].tolist()
        options = {"max_new_tokens": 10, "do_sample": False, "eos_token_id": sampler.stop_ids}
        answers.append(model.generate(**inputs, **options)[0, len(prompts[-1][0]) :].tolist())

        if row is ROWS[2]:
            layout, params, (tokens, pictures) = sampler.model.layout, sampler.model.weights(), prompts[-1]
            images = ImageInputs.empty(1, len(tokens), layout.architecture.hidden_size, np.float32)
            images.write(0, slice(None), np.array(tokens), pictures, ImageEncoder(layout)(params, pictures))
            logits = jax.jit(Decoder(layout.architecture).__call__)(
                jax.device_get(params), np.array([tokens]), None, images
            )
            with torch.no_grad():
                np.testing.assert_allclose(logits, model(**inputs).logits.numpy(), atol=3e-4)
    tokens, pictures = zip(*prompts, strict=True)
    assert sampler.model.answers(tokens, Sampling(10), pictures=pictures) == answers


@every_model
@pytest.mark.long_except("idefics3", "qwen3_5", "gemma3", "gemma4")
def test_an_update_of_the_whole_model_takes_the_gradient_of_transformers(run, tmp_path):
    run.train(*SGD, "model.train_vision=all").succeeded()
    model, loss = peer_loss(run.model, run)
    assert run.column("loss") == pytest.approx([loss.item()], rel=1e-5)
    assert_followed_gradient(run, model, loss, tmp_path)


@pytest.mark.parametrize("name", ["idefics3", "qwen3_5", "gemma3", "gemma4_large"])
@pytest.mark.parametrize("objective", ["dpo", "kto", "grpo"])
@pytest.mark.long_except("dpo-gemma3", "kto-idefics3", "grpo-qwen3_5")
def test_other_objectives_take_the_gradient_of_their_formula(run, name, objective, tmp_path):
    import torch

    reference = vision.write_model(tmp_path / "reference", name)
    save_file(
        {key: 0.98 * each for key, each in read_tensors(reference).items()},
        reference / "model.safetensors",
        {"format": "pt"},
    )
    model, frozen, processor = vision.load(run.model), vision.load(reference), vision.processor_of(run.model)

    def log_probs(model, row, answer=None, ids=None):
        row = row | {"messages": [row["messages"][0], answer or row["messages"][1]]}
        return vision.peer_log_probs(model, processor, row, run.data.parent, ids)

    def log_ratio(*given):
        return log_probs(model, *given).sum() - log_probs(frozen, *given).sum().detach()

    keys = *SGD, "model.train_vision=all"
    if objective == "grpo":
        model.get_input_embeddings().padding_idx = None  # A random model may draw the pad token, which PyTorch freezes.
        run.train(*vision.grpo_keys(run), *keys, "trainer.scale_rewards=none", "trainer.loss_type=dapo").succeeded()
        answers = list(map(json.loads, run.data.with_name("rewards.jsonl").read_text().splitlines()))
        rewards = np.reshape([sum(ids) % 5 for ids in answers], (4, 3))
        advantages = (rewards - rewards.mean(axis=1, keepdims=True)).ravel()
        terms = [-advantages[n] * log_probs(model, ROWS[n // 3], None, ids).sum() for n, ids in enumerate(answers)]
        loss = sum(terms) / sum(map(len, answers))
    else:
        labelled = [row | {"label": number % 2 == 0} for number, row in enumerate(ROWS)]
        vision.write_data(run.data.parent, labelled if objective == "kto" else map(vision.as_pair, ROWS))
        run.train(f"recipe={objective}", f"trainer.ref_model={reference}", *keys).succeeded()
        if objective == "dpo":
            margins = torch.stack([log_ratio(row) - log_ratio(row, vision.saying("No.")) for row in ROWS])
            loss = -torch.nn.functional.logsigmoid(0.1 * margins).mean()
        else:
            baseline = max(
                0, np.mean([log_ratio(row, ROWS[n - 1]["messages"][1]).item() for n, row in enumerate(ROWS)])
            )
            gains = 0.1 * (torch.stack([log_ratio(row) for row in ROWS]) - baseline)
            loss = torch.sigmoid(gains * torch.tensor([-1, 1, -1, 1])).mean()
            assert run.column("kl") == pytest.approx([baseline], abs=1e-4)
        assert run.column("loss") == pytest.approx([loss.item()], rel=1e-4)
    assert_followed_gradient(run, model, loss, tmp_path)


@pytest.mark.long
@pytest.mark.parametrize(("name", "objective"), [("qwen3_5", "simpo"), ("gemma3", "orpo")])
def test_objectives_without_a_reference_take_the_gradient_of_their_formula(run, objective, tmp_path):
    import torch
    from torch.nn.functional import logsigmoid

    model, processor = vision.load(run.model), vision.processor_of(run.model)
    rejecting = [row | {"messages": [row["messages"][0], vision.saying("No.")]} for row in ROWS]
    chosen, rejected = (
        torch.stack([vision.peer_log_probs(model, processor, row, run.data.parent).mean() for row in rows])
        for rows in ([row | {"messages": row["messages"][:2]} for row in ROWS], rejecting)
    )
    if objective == "simpo":
        loss = -logsigmoid(2 * (chosen - rejected) - 0.5).mean()
    else:
        loss = -(chosen + 0.1 * logsigmoid(chosen.exp().logit() - rejected.exp().logit())).mean()

    vision.write_data(run.data.parent, map(vision.as_pair, ROWS))
    run.train(f"recipe={objective}", *SGD, "model.train_vision=all").succeeded()
    assert run.column("loss") == pytest.approx([loss.item()], rel=1e-4)
    assert_followed_gradient(run, model, loss, tmp_path)


def assert_followed_gradient(run, model, loss, tmp_path):
    export(run.folder, tmp_path / "export").succeeded()
    loss.backward()
    assert read_tensors(tmp_path / "export").keys() == read_tensors(run.model).keys()
    trained, checked = dict(vision.load(tmp_path / "export").named_parameters()), []
    for tensor, before in model.named_parameters():
        gradient = np.zeros(before.shape) if before.grad is None else before.grad.numpy()
        change = (before - trained[tensor]).detach().numpy()
        np.testing.assert_allclose(change, gradient, atol=2e-6 + 2e-3 * np.abs(gradient).max(), err_msg=tensor)
        checked += [tensor] * bool("patch_embed" in tensor and np.abs(gradient).max() > 1e-4)
    assert checked


@every_model
@pytest.mark.long_except("idefics3")
def test_peft_loads_an_adapter_that_was_trained_on_images(run, tmp_path):
    import torch
    from peft import PeftModel

    run.train("model.lora.rank=2", "trainer.max_steps=2", "trainer.checkpoint.interval=1").succeeded()
    export(run.saved(1), tmp_path / "adapter", "--adapter").succeeded()

    model, processor = (
        PeftModel.from_pretrained(vision.load(run.model), tmp_path / "adapter"),
        vision.processor_of(run.model),
    )
    loss = -torch.cat([vision.peer_log_probs(model, processor, row, run.data.parent) for row in ROWS]).mean()
    assert run.column("loss")[1] == pytest.approx(loss.item(), rel=1e-5)
    assert run.column("loss")[1] < run.column("loss")[0] - 1e-3


@pytest.mark.parametrize("name", ["idefics3"])
@pytest.mark.parametrize("is_nested", [False, True])
def test_an_export_prepares_images_as_its_run_did(run, tmp_path, is_nested):
    if is_nested:  # transformers 5 saves the image processor's settings within the whole processor's.
        vision.processor_of(run.model).save_pretrained(run.model)
        (run.model / "preprocessor_config.json").unlink()
    changes = "data.collator.image_processor={do_image_splitting:false}", "trainer.checkpoint.interval=1"
    run.train(*changes, "trainer.max_steps=2", "model.train_vision=projector").succeeded()
    export(run.saved(1), tmp_path / "export").succeeded()

    assert not vision.processor_of(tmp_path / "export").image_processor.do_image_splitting
    assert run.column("loss")[1] == pytest.approx(peer_loss(tmp_path / "export", run)[1].item(), rel=1e-5)


@pytest.mark.parametrize("name", ["idefics3", "qwen3_5", "gemma3", "gemma4"])
def test_an_image_of_any_size_gets_the_processors_tokens(run):
    sampler, processor = Sampler(open_model(run.model)), vision.processor_of(run.model)
    for width, height in np.random.RandomState(0).randint(3, 90, (40, 2)).tolist():
        image, messages = vision.noise(width, height), ROWS[0]["messages"][:1]
        expected = vision.peer_inputs(processor, messages, [image], is_prompt=True)["input_ids"][0].tolist()
        assert sampler.prompt(messages, images=[image])[0] == expected, (width, height)


@pytest.mark.parametrize("side", [26, 27, 32, 70])
def test_smolvlms_patches_take_the_positions_that_transformers_rounds_them_to(side):
    import torch
    from transformers.models.idefics3.modeling_idefics3 import Idefics3VisionConfig, Idefics3VisionEmbeddings

    from models.vision.siglip import Idefics3Tower

    sizes = {"image_size": side, "patch_size": 1, "hidden_size": 1}
    theirs = Idefics3VisionEmbeddings(Idefics3VisionConfig(**sizes, num_attention_heads=1))
    with torch.no_grad():
        theirs.patch_embedding.bias.zero_()
        theirs.position_embedding.weight[:, 0] = torch.arange(side**2)
        taken = theirs(torch.zeros(1, 3, side, side), torch.ones(1, side, side, dtype=torch.bool))[0, :side, 0]
    assert Idefics3Tower(type="idefics3", scale_factor=1, **sizes).position_numbers.tolist() == taken.tolist()
