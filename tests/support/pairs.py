"""Preference pairs for the tiny models, scores on two plain sequences a pair, and DPO as its papers write it."""

import dataclasses
import functools
import json
import random

import jax
import jax.numpy as jnp
import numpy as np

from models.kernels.backends import BACKENDS
from tests.support import peer, tiny
from tests.support.models import load_folder
from tests.support.runs import SftRun, read_checkpoint

BETA = 0.05
ONE_SGD_UPDATE = (
    "~trainer.groups.slow",
    "trainer.groups.all={_target_:optax.sgd,lr:1}",
    "trainer.max_grad_norm=null",
    "trainer.max_steps=1",
)


def rows(count):
    chance = random.Random(1)
    chats = [(tiny.conversation(chance), tiny.conversation(chance)) for _ in range(count)]
    return [
        {"prompt": one[0]["content"], "chosen": one[1]["content"], "rejected": two[1]["content"] + "?"}
        for one, two in chats
    ]


def spell_out(row):
    """The tokens of the prompt and of both answers."""
    prompt = [*tiny.spell_out([{"role": "user", "content": row["prompt"]}])[0], tiny.START, *b"assistant\n"]
    return prompt, [*row["chosen"].encode(), tiny.END], [*row["rejected"].encode(), tiny.END]


class DpoRun(SftRun):
    def arguments(self, *overrides):
        limits = (
            "data.collator.max_length=80",
            "data.collator.max_completion_length=40",
            "trainer.micro_batch_tokens=256",
        )
        return super().arguments("recipe=dpo", f"trainer.beta={BETA}", "data.shuffle=false", *limits, *overrides)


def assert_update_follows(run, formula):
    """For a run of `ONE_SGD_UPDATE`. `formula` gives the loss and the metrics from the parameters."""
    before, after = load_folder(run.model)[1], read_checkpoint(run.saved(1))
    (loss, metrics), gradients = jax.value_and_grad(formula, has_aux=True)(before)
    for name, expected in (metrics | {"loss": loss}).items():
        np.testing.assert_allclose(run.column(name), [expected], rtol=2e-4, err_msg=name)
    for path, gradient in gradients.items():
        tolerance = 2e-7 + 2e-4 * np.abs(gradient).max()
        np.testing.assert_allclose(before[path] - after[f"params/{path}"], gradient, atol=tolerance, err_msg=path)


def assert_6_updates_match_trl(run, recipe, settings, trainer_class, config_class, metrics, **only_for_trl):
    """Both read the run's rows as plain text. The caller imports TRL, so that other tests need no PyTorch."""
    import datasets
    from transformers import AutoTokenizer

    keys = (f"trainer.{key}={value}" for key, value in settings.items())
    group = "trainer.groups.slow={lr:3e-4,b2:0.999,eps:1e-6}"
    run.train(f"recipe={recipe}", "data.collator.chat_template=none", "trainer.max_steps=6", group, *keys).succeeded()
    config = config_class(
        str(run.folder.with_name("trl")),
        max_steps=6,
        **peer.TRL_SETTINGS,
        remove_unused_columns=False,
        **{key: value for key, value in settings.items() if key != "ref_model"},
        **only_for_trl,
    )
    data = datasets.Dataset.from_list([json.loads(line) for line in run.data.read_text().splitlines()])
    # TRL's pair trainers add a start token wherever one is named, and this tokenizer starts no text with it.
    tokenizer = AutoTokenizer.from_pretrained(run.model, bos_token=None, pad_token="<|im_start|>")
    reference = {"ref_model": peer.load(settings["ref_model"])} if "ref_model" in settings else {}
    trainer = trainer_class(
        peer.load(run.model), args=config, train_dataset=data, processing_class=tokenizer, **reference
    )
    trainer.train()
    history = [line for line in trainer.state.log_history if "loss" in line]
    for name in ("loss", "grad_norm", "logps/chosen", "rewards/rejected", "rewards/margins", *metrics):
        expected = np.array([float(line[name]) for line in history])
        np.testing.assert_allclose(run.column(name), expected, atol=1e-3 * np.abs(expected).max(), err_msg=name)


@functools.partial(jax.jit, static_argnums=0)
def _sums(model, params, tokens, is_answer):
    logits = model(params, tokens)[:, :-1]
    log_probs = jax.nn.log_softmax(logits)
    picked = jnp.take_along_axis(log_probs, tokens[:, 1:, None], axis=-1)[..., 0]
    each = {
        "log_prob": picked,
        "length": 1,
        "aligned": picked - jnp.log(jnp.square(jnp.exp(log_probs)).sum(axis=-1)),
        "z": jax.nn.logsumexp(logits, axis=-1) ** 2,
    }
    return {name: (values * is_answer[:, 1:]).sum(axis=1).reshape(-1, 2).T for name, values in each.items()}


def answer_sums(folder, pairs, params=None):
    """Sums over each answer, `[2, pairs]`."""
    model, stored = load_folder(folder)
    tokens, is_answer = np.zeros((2, 2 * len(pairs), 80), int)
    sequences = [(prompt, answer) for prompt, *answers in map(spell_out, pairs) for answer in answers]
    for row, (prompt, answer) in enumerate(sequences):
        tokens[row, : len(prompt + answer)] = prompt + answer
        is_answer[row, len(prompt) : len(prompt + answer)] = 1
    return _sums(dataclasses.replace(model, attention=BACKENDS["plain"]), params or stored, tokens, is_answer)


def pair_loss(name, ratios, lengths, wrong=0.0):
    """`ratios` are `[2, pairs]` of log(policy / reference)."""

    def s(x):
        return 1 / (1 + jnp.exp(-x))

    log, (w, r) = jnp.log, BETA * ratios
    per_token, odds = ratios[0] / lengths[0] - ratios[1] / lengths[1], wrong / (1 - wrong)
    return {
        "sigmoid": lambda: -(1 - wrong) * log(s(w - r)) - wrong * log(s(r - w)),
        "robust": lambda: (-(1 - wrong) * log(s(w - r)) + wrong * log(s(r - w))) / (1 - 2 * wrong),
        "hinge": lambda: jnp.maximum(0, 1 - (w - r)),
        "ipo": lambda: (per_token - 1 / (2 * BETA)) ** 2,
        "exo_pair": lambda: s(w - r) * log(s(w - r) / (1 - wrong)) + s(r - w) * log(s(r - w) / wrong),
        "nca_pair": lambda: -log(s(w)) - log(s(-w)) / 2 - log(s(-r)) / 2,
        "bco_pair": lambda: -log(s(w)) - log(s(-r)),
        "sppo_hard": lambda: (ratios[0] - 0.5 / BETA) ** 2 + (ratios[1] + 0.5 / BETA) ** 2,
        "apo_zero": lambda: 1 - s(w) + s(r),
        "apo_down": lambda: s(w) + 1 - s(w - r),
        "discopop": lambda: -(1 - s((w - r) / 0.05)) * log(s(w - r)) + s((w - r) / 0.05) * jnp.exp(r - w),
        "sigmoid_norm": lambda: -log(s(BETA * per_token)),
        "udpo": lambda: -(1 + odds**0.5) / (1 - odds**0.5) * log((jnp.exp(w - r) + odds) / (jnp.exp(w - r) + 1)),
    }[name]()
