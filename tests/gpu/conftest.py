import json
import re

import jax
import pytest

from sharding.chips import GPUS, Cluster
from tests.support.runs import call
from tools.planning.compile_only import compile_only_gpus


@pytest.fixture(scope="session")
def compile_for(tmp_path_factory):
    import tools.plan

    def compile_for(gpus, *overrides, attention="cudnn", initialization="/no/such/folder"):
        file = tmp_path_factory.mktemp("plan") / "program.txt"
        arguments = [*overrides, f"initialization={initialization}", "--gpu", gpus, "--json", "--program", file]
        result = json.loads(call(tools.plan.main, arguments).succeeded().out)
        assert (result["method"], result["attention"], result["fits"]) == ("compiled", attention, True)
        return result, file.read_text()

    return compile_for


@pytest.fixture
def races(monkeypatch):
    """Lists, for each kernel that Mosaic's interpreter has run, whether it found a race."""
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

    records, make_record = [], gpu_callbacks.GPURaceDetectionState

    def keep(**options):  # JAX itself keeps only the last kernel's record.
        records.append(make_record(**options))
        return records[-1]

    monkeypatch.setattr(gpu_callbacks, "GPURaceDetectionState", keep)
    yield lambda: [each.races_found for each in records]
    gpu_callbacks.reset_gpu_interpret_mode_state()


@pytest.fixture
def spilled_bytes(monkeypatch, capfd):
    """Compiles a function for an H100, and lists what `ptxas` spills of each Mosaic kernel's registers."""
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")

    def spilled_bytes(function, *arguments):
        with compile_only_gpus(Cluster("h100-1", GPUS["h100"], 1)) as (device,):
            sharding = jax.sharding.SingleDeviceSharding(device)
            typed = jax.tree.map(
                lambda each: jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=sharding), arguments
            )
            jax.jit(function).lower(*typed).compile({"xla_gpu_autotune_level": 0})
        report = "".join(capfd.readouterr())
        assert "serialized" not in report  # ptxas says so if it cannot let the products run asynchronously.
        return list(map(int, re.findall(r"(\d+) bytes spill stores", report)))

    return spilled_bytes
