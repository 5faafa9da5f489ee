"""Model files that would take hours or gigabytes, and the largest real ones."""

import json
import shutil

import pytest

from horizonlm_base import limits
from horizonlm_base.errors import UserError
from horizonlm_base.location import locate
import tools.generate
from horizonlm_store.checkpoints.checkpoint import Checkpoint
from models.hf.config import architecture_from_hf
from models.hf.peft import PeftSettings
from models.hf.safetensors_header import read_headers
from models.hf.weights import weight_files
from tests.support import tiny
from tests.support.runs import FIXTURES, call, export

DEEP = b'{"a": ' + b"[" * 100_000 + b"]" * 100_000 + b"}"
CHECKPOINT = FIXTURES / "format_2" / "run" / "checkpoints" / "000000000002"


def write_header(file, header, length=None):
    """With `length`, the rest of the header is a hole in the file."""
    with file.open("wb") as stream:
        stream.write((length or len(header)).to_bytes(8, "little") + header)
        stream.truncate(8 + (length or len(header)))
    return locate(file)


@pytest.mark.parametrize(
    "name",
    [
        "config.json",
        "model.safetensors.index.json",
        "generation_config.json",
        "tokenizer_config.json",
        "adapter_config.json",
        "metadata.json",
    ],
)
def test_a_file_that_is_huge_or_deep_is_refused(name, tmp_path):
    folder = tmp_path / "model"
    if name == "metadata.json":
        shutil.copytree(CHECKPOINT, folder)
    else:
        tiny.write_model(folder, files=2)
    if name == "adapter_config.json":
        (folder / "config.json").unlink()
    (folder / name).write_bytes(DEEP)
    export(folder, tmp_path / "out").failed_with(name, "limit is 64 levels")
    with (folder / name).open("wb") as stream:
        stream.truncate(2**33)
    export(folder, tmp_path / "out").failed_with(name, "limit of 64 MiB")


@pytest.mark.parametrize(
    ("text", "limit"),
    [(b"[" * 70 + b"]" * 70, "64 levels"), (b"[" + b"[]," * 2**21 + b"0]", "4,194,304 values")],
    ids=["deep", "many"],
)
def test_json_that_python_could_still_read_is_refused(text, limit):
    with pytest.raises(UserError, match=limit):
        limits.parse_json(text, "it")


def test_headers_past_a_limit_are_refused(tmp_path):
    with pytest.raises(UserError, match="limit of 64 MiB"):
        read_headers([write_header(tmp_path / "one", b"{", 99_000_000)])
    with pytest.raises(UserError, match="with those of the other files, is larger than the limit of 64 MiB"):
        read_headers([write_header(tmp_path / str(n), b"{", 30_000_000) for n in range(3)])
    with pytest.raises(UserError, match="64 levels"):
        read_headers([write_header(tmp_path / "one", DEEP)])
    text_times_size = {"a": {"dtype": "F32", "shape": ["a", 10**15], "data_offsets": [0, 0]}}
    with pytest.raises(UserError, match="not a list of sizes"):
        read_headers([write_header(tmp_path / "one", json.dumps(text_times_size).encode())])


@pytest.mark.parametrize(
    ("keys", "limit"),
    [
        ({"num_hidden_layers": 10**12}, "1,024"),
        ({"model_type": "smollm3", "num_hidden_layers": 1025}, "1,024"),
        ({"model_type": "gemma3", "text_config": {"num_hidden_layers": 1025, "sliding_window_pattern": 6}}, "1,024"),
        ({"model_type": "mixtral", "num_local_experts": "1000000000"}, "4,096"),
        ({"model_type": "qwen3_moe", "num_experts": 1000, "num_hidden_layers": 1000}, "100,000"),
        ({"head_dim": 10**9}, "4,096"),
        ({"intermediate_size": 10**9}, "262,144"),
        ({"vocab_size": 10**9}, "4,194,304"),
    ],
)
def test_an_absurd_size_is_refused(keys, limit):
    with pytest.raises(UserError, match=f"the limit is {limit}"):
        architecture_from_hf(tiny.CONFIG | {"architectures": None} | keys, "it")


def test_a_checkpoint_of_too_many_layers_is_refused(tmp_path):
    file = shutil.copytree(CHECKPOINT, tmp_path / "step") / "metadata.json"
    metadata = json.loads(file.read_text())
    metadata["config"]["model"]["num_hidden_layers"] = 10**12
    del metadata["crc32"], metadata["format_version"]  # as the first release wrote it
    file.write_text(json.dumps(metadata))
    call(tools.generate.main, [file.parent, "Hi"]).failed_with("num_hidden_layers", "the limit is 1,024")


def test_an_adapters_pattern_that_never_ends_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "_SECONDS", 0.2)
    settings = PeftSettings(peft_type="LORA", rank_pattern={"up_proj": 3, "((.*)*)*!": 5})
    assert settings.rank_and_alpha("model.layers.10.mlp.up_proj") == (3, 8)
    with pytest.raises(UserError, match=r"rank_pattern .* s of processor time"):
        settings.rank_and_alpha("model.layers.10.self_attn.q_proj")


def test_the_largest_real_files_pass(tmp_path):
    names = [f"model.language_model.layers.{n // 1500}.mlp.experts.{n % 1500}.gate_proj.weight" for n in range(100_000)]
    index = {"weight_map": {name: f"model-{n % 200:05d}-of-00200.safetensors" for n, name in enumerate(names)}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    assert len(weight_files(locate(tmp_path))) == 200
    header = dict.fromkeys(names, {"dtype": "BF16", "shape": [0, 7168], "data_offsets": [0, 0]})  # noqa: RUF024
    assert len(read_headers([write_header(tmp_path / "one", json.dumps(header).encode())])) == 100_000

    files = {f"state/params-{n:05d}.safetensors": {"bytes": 2**32, "crc32": 2**31} for n in range(1000)}
    held_out = {"data": [10**8, 100_000, " ".join(f"{n * 1000}:{n:012x}" for n in range(100_000))]}
    metadata = {"config": {}, "step": 1, "files": files, "held_out": held_out}
    (tmp_path / "metadata.json").write_text(json.dumps(metadata, indent=2))
    assert Checkpoint(locate(tmp_path)).metadata.items() >= metadata.items()
