"""HorizonLM's whole run on rows with images, from the files to the update."""

import tempfile
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from configs.loading import load_config
from horizonlm_store.stored_model import open_model
from tools.benchmarks.systems import job as common
from trainers.runner.callbacks import Callback, Running
from trainers.sft_trainer import SFTTrainer
from trainers.step.utilization import peak_flops


def train(job: common.Job, scratch: str) -> None:
    optimizer = {
        "lr": common.LR,
        "b1": common.B1,
        "b2": common.B2,
        "eps": common.EPS,
        "warmup_steps": 0,
        "decay_steps": 0,
    }
    size, model = len(job.updates[0]), open_model(job.model)
    trainer = {"run_dir": scratch, "global_batch_size": size, "groups.slow": optimizer}
    data = {
        "dataset.path": str(common.image_rows()),
        "shuffle": False,
        "collator.image_processor": common.IMAGE_SETTINGS,
    }
    config = load_config({"name": "sft", "initialization": job.model, "trainer": trainer, "data": data})
    tower, peak = model.tower(), peak_flops(jax.devices(), jnp.dtype(jnp.float32))
    assert tower
    spec = tower.spec
    common.report_facts(matmul_flops=peak)

    class Report(Callback):
        def after_update(self, run: Running, metrics: Mapping[str, Any]) -> None:
            counts = [each.tokens.count(spec.image_token_id) for each in job.updates[metrics["step"] - 1]]
            flops = 2 * sum(spec.multiplications(model.architecture.hidden_size, count) for count in counts)
            flops += metrics["mfu"] * metrics["step_time_s"] * peak
            slots = metrics["atom_count"] / metrics["packing_fill"]
            common.report_update(
                metrics["loss"], flops=flops, slots=slots, device=jax.devices()[0].device_kind, plan=None
            )

    SFTTrainer(config, callbacks=[Report()]).train()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        train(common.Job.from_command_line(), folder)
