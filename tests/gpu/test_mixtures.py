"""gpt-oss-20b and Gemma 4 26B-A4B with LoRA, as XLA compiles them for one H100."""

import json

import pytest

from tests.gpu.test_fast_paths import loops_of
from tests.support.runs import SHARED
from tools.planning.launches import DataSizes, list_launches

pytestmark = pytest.mark.gpu

GPT_OSS_20B = {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32}
"""The rest of its shape is the family's default."""
GEMMA_26B = SHARED / "model-configs" / "gemma-4-26B-A4B.json"
LORA = "name=sft", "model.lora.rank=16", "data.collator.max_length=4096"


@pytest.fixture
def plan(compile_for, tmp_path):
    def plan(config, *keys, attention):
        (tmp_path / "config.json").write_text(json.dumps(config))
        result, program = compile_for("h100-1", *LORA, *keys, attention=attention, initialization=tmp_path)
        assert result["experts"] == "mosaic"
        return result, program

    return plan


def grouped_products(program):
    return sum(each.kind == "grouped product" for each in list_launches(program, DataSizes({})))


@pytest.mark.long_except("cudnn-null")
@pytest.mark.parametrize(("kernel", "codec"), [("cudnn", "null"), ("block_sparse", "mxfp4")])
def test_sinks_stay_in_the_fused_kernel_and_experts_with_biases_are_grouped(kernel, codec, plan):
    keys = "trainer.micro_batch_tokens=8192", f"model.attention_backend={kernel}", f"model.quantize={codec}"
    result, program = plan(GPT_OSS_20B | {"num_hidden_layers": 2, "vocab_size": 1024}, *keys, attention=kernel)
    work = result["work_per_token"]
    assert (work["attention_forward_calls"], work["attention_backward_calls"]) == (2, 2)
    assert (grouped_products(program), loops_of(program)) == (2 * 27, [])


@pytest.mark.long
def test_gpt_oss_20b_fits(plan):
    _, program = plan(GPT_OSS_20B, attention="cudnn")
    assert grouped_products(program) == 24 * 27


@pytest.mark.long
def test_gemma_4_26b_fits(plan):
    if not GEMMA_26B.exists():
        pytest.skip(f"{GEMMA_26B} is missing")
    chosen = "trainer.micro_batch_tokens=8192", "model.recompute=layer"  # The search ends here, after four compiles.
    _, program = plan(json.loads(GEMMA_26B.read_text()), *chosen, attention="cudnn")
    assert grouped_products(program) >= 30 * 27
