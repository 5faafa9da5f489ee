"""Qwen3.5 with its vision tower, as XLA compiles it for an H100."""

import json

import pytest

from tests.support.runs import SHARED

pytestmark = pytest.mark.gpu


def test_a_plan_counts_the_towers_work_memory_and_time(compile_for, tmp_path):
    if not (file := SHARED / "model-configs" / "Qwen3.5-27B.json").exists():
        pytest.skip("the published config is not here")
    config = json.loads(file.read_text())
    config["text_config"] |= {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    keys = "name=sft", "data.collator.max_length=1024", "model.lora.rank=16", "model.train_vision=all"
    result, _ = compile_for("h100-1", *keys, "--image-tokens", "256", initialization=tmp_path)

    layer, merger = 4 * 1152**2 + 2 * 1152 * 4304, 4608 * (4608 + 5120)
    forward = 2 * 1024 * 27 * (layer + 2 * 1024 * 1152) + 2 * 256 * merger
    assert result["images"]["flops_per_image"] == pytest.approx(3 * forward, rel=0.01)
    assert result["bytes_per_chip"]["gradients"] > 4 * (27 * layer + merger)
    # It makes five passes where three are needed, and products take less than half of their time.
    needed = 32 * 3 * forward / 700e12
    assert 5 / 3 < result["estimated_step_time_parts_s"]["vision tower"] / needed < 4
