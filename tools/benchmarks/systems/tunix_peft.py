"""Tunix's `PeftTrainer` on packed rows, which keeps it to one compiled shape. Its setting is `precision`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from tunix.models.llama3 import model as llama
from tunix.models.llama3.params import create_model_from_safe_tensors
from tunix.sft import peft_trainer

from tools.benchmarks.systems import job as common

_ROW_TOKENS = 1024


def load_model(job: common.Job) -> Any:
    shape = job.model_config()
    config = llama.ModelConfig(
        num_layers=shape["num_hidden_layers"],
        vocab_size=shape["vocab_size"],
        embed_dim=shape["hidden_size"],
        hidden_dim=shape["intermediate_size"],
        num_heads=shape["num_attention_heads"],
        head_dim=shape.get("head_dim", shape["hidden_size"] // shape["num_attention_heads"]),
        num_kv_heads=shape["num_key_value_heads"],
        rope_theta=shape["rope_theta"],
        norm_eps=shape["rms_norm_eps"],
        weight_tying=shape["tie_word_embeddings"],
    )
    # Tunix's attention does not pass `rope_theta` to the rotary embedding.
    llama.apply_rope = functools.partial(llama.apply_rope, rope_theta=shape["rope_theta"])
    model = create_model_from_safe_tensors(job.model, config, dtype=jnp.float32)
    model.embedder.input_embedding = nnx.Variable(model.embedder.input_embedding[...])  # Only a `Param` is trained.
    return model


def as_inputs(row: dict[str, list[int]]) -> dict[str, np.ndarray]:
    tokens, is_target, positions, segments = (np.array([values]) for values in row.values())
    mask = np.tril(segments[:, :, None] == segments[:, None, :])
    return {"input_tokens": tokens, "input_mask": is_target, "positions": positions, "attention_mask": mask}


def train(job: common.Job) -> None:
    updates = [[as_inputs(row) for row in common.packed_rows(update, _ROW_TOKENS)] for update in job.updates]
    rows = max(map(len, updates))  # Tunix accumulates a fixed number of rows.
    for update in updates:
        update += [update[0] | {"input_mask": np.zeros_like(update[0]["input_mask"])}] * (rows - len(update))
    adamw = optax.adamw(common.LR, common.B1, common.B2, common.EPS, weight_decay=0.0)
    config = peft_trainer.TrainingConfig(eval_every_n_steps=10**9, gradient_accumulation_steps=rows)
    trainer = peft_trainer.PeftTrainer(
        load_model(job), optax.chain(optax.clip_by_global_norm(common.MAX_GRAD_NORM), adamw), config
    )
    own_loss, losses = trainer.loss_fn, []

    def loss(model: Any, input_tokens: Any, input_mask: Any, positions: Any, attention_mask: Any) -> Any:
        graph, state = nnx.split(model)
        model = nnx.merge(graph, jax.tree.map(lambda array: array.astype(job.setting["precision"]), state))

        def with_float32_logits(*arguments: Any) -> tuple[jax.Array, Any]:
            logits, cache = model(*arguments)
            return logits.astype(jnp.float32), cache

        output = own_loss(with_float32_logits, input_tokens, input_mask, positions, attention_mask)
        jax.debug.callback(note, output.primary_loss.unreduced_sum, output.primary_loss.denominator)
        return output

    def note(total: np.ndarray, count: np.ndarray) -> None:
        losses.append((float(total), float(count)))

    def batches() -> Any:
        for update in updates:
            yield from update
            # This runs when the trainer asks for the next batch, so this update has been dispatched.
            jax.block_until_ready(nnx.state(trainer.model))
            jax.effects_barrier()
            total, count = np.sum(losses[-rows:], axis=0)
            common.report_update(float(total / count))

    trainer.with_loss_fn(loss).train(batches())


if __name__ == "__main__":
    train(common.Job.from_command_line())
