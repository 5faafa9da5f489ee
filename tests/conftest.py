"""The environment of all tests: 8 simulated CPU devices, and stand-ins on loopback for every remote service."""

import gc
import os
import socket
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import horizonlm_base.location  # noqa: F401 (it chooses gcsfs's class, before any test imports that)
from tests.support.hub_server import HubServer

# Set before any library reads them. Tests of the real model start processes in the untouched `USER_ENV`.
os.environ.update(
    JAX_PLATFORMS="cpu",
    TPU_SKIP_MDS_QUERY="1",
    AWS_EC2_METADATA_DISABLED="true",
    NO_GCE_CHECK="true",
    GOOGLE_AUTH_TOKEN_FOR_TESTING="stand-in-for-a-token",  # or TensorStore asks the cloud's metadata server for one
    FSSPEC_GCS='{"token": "anon"}',
    HF_HUB_DISABLE_TELEMETRY="1",
    WANDB_ERROR_REPORTING="false",
)
USER_ENV = dict(os.environ)
_SCRATCH = tempfile.TemporaryDirectory(prefix="horizonlm-tests-")
_HUB = HubServer()
# XLA's older emitters take half as long. Later versions end the process at a flag that they no longer know.
_QUICK_COMPILING = (
    " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    " --xla_llvm_disable_expensive_passes=true"
)
# TensorStore reads its address once, so all emulators of this process share one port. Binding it keeps others off it.
_GCS_PORT = socket.socket()
_GCS_PORT.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
_GCS_PORT.bind(("127.0.0.1", 0))
for name in ("HF_ID", "HF_HUB_CACHE", "HF_HUB_OFFLINE", "WANDB_API_KEY", "WANDB_MODE", "AWS_PROFILE"):
    os.environ.pop(name, None)
os.environ.update(
    # Tiny models spend their time in the compiler.
    XLA_FLAGS="--xla_force_host_platform_device_count=8 --xla_backend_optimization_level=0"
    + _QUICK_COMPILING * version("jax").startswith("0.10."),
    # Parallel workers share the cache of the process that started them.
    JAX_COMPILATION_CACHE_DIR=os.environ.setdefault("HORIZONLM_TEST_CACHE", f"{_SCRATCH.name}/xla"),
    JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0.05",
    HF_ENDPOINT=_HUB.url,
    HF_HOME=f"{_SCRATCH.name}/hf",
    HF_TOKEN=_HUB.token,
    HF_HUB_DISABLE_XET="1",
    WANDB_BASE_URL=_HUB.url,
    STORAGE_EMULATOR_HOST=_HUB.url,  # a test that starts no bucket must not reach Google's
    TENSORSTORE_GCS_HTTP_URL=f"http://127.0.0.1:{_GCS_PORT.getsockname()[1]}",
    WANDB_CONFIG_DIR=f"{_SCRATCH.name}/wandb",
    WANDB_CACHE_DIR=f"{_SCRATCH.name}/wandb",
    NETRC=f"{_SCRATCH.name}/netrc",
)

gc.set_threshold(100_000, 20, 100)  # tracing makes many short-lived objects, and each collection walks JAX's own

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    missing = set()
    for item in items:
        if kept := item.get_closest_marker("long_except"):
            missing |= {f"{item.nodeid.partition('[')[0]}[{case}]" for case in kept.args}
            if item.callspec.id not in kept.args:
                item.add_marker("long")
    if (missing := missing - {item.nodeid for item in items}) and not any("[" in each for each in config.args):
        raise pytest.UsageError(f"long_except names cases that do not exist, so CI would run none: {sorted(missing)}")


def pytest_sessionfinish():
    gc.freeze()  # or each worker ends by collecting for so long that xdist interrupts it


def pytest_configure_node(node):
    node.workerinput["user_env"] = USER_ENV  # a parallel worker starts with the stand-ins already in its environment


@pytest.fixture
def hub():
    _HUB.reset()
    return _HUB


@pytest.fixture(scope="session")
def user_env(request):
    return getattr(request.config, "workerinput", {}).get("user_env", USER_ENV)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.support.tiny import write_model

    return write_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_data(tmp_path_factory):
    from tests.support.tiny import horizons, write_rows

    return write_rows(tmp_path_factory.mktemp("data") / "horizons.jsonl", horizons(20))


@pytest.fixture
def run(tiny_model, tiny_data, tmp_path):
    from tests.support.runs import TinyRun

    return TinyRun(tmp_path / "run", tiny_model, tiny_data)


@pytest.fixture
def sft(tiny_model, tmp_path):
    """A run of the recipe `sft` on 12 conversations: 3 updates an epoch."""
    from tests.support.runs import SftRun
    from tests.support.tiny import horizons, write_rows

    rows = [{"messages": row["episode_00"]} for row in horizons(12)]
    return SftRun(tmp_path / "sft", tiny_model, write_rows(tmp_path / "sft.jsonl", rows))


@pytest.fixture(scope="session")
def unbroken(tiny_model, tiny_data, tmp_path_factory):
    """A finished run of 8 updates, which crosses an epoch's end. Tests only read it."""
    from tests.support.runs import TinyRun

    finished = TinyRun(tmp_path_factory.mktemp("unbroken") / "run", tiny_model, tiny_data)
    finished.train().succeeded()
    return finished


@pytest.fixture(scope="session", params=["stored", pytest.param("live", marks=pytest.mark.peer)])
def peer_values(request):
    import numpy as np

    from tests.support import peer

    return dict(np.load(peer.STORED)) if request.param == "stored" else peer.compute()


@pytest.fixture(scope="session")
def transformers_paths():
    """For each major version, what to put on `PYTHONPATH` to get it."""
    older = Path(sys.prefix, "transformers-4")
    assert older.exists(), "transformers 4 is not installed: run scripts/test --peer"
    return {"4": str(older), "5": ""}


@pytest.fixture
def one_device(monkeypatch):
    import jax

    monkeypatch.setattr(jax, "devices", lambda: jax.local_devices()[:1])


@pytest.fixture(scope="session", autouse=True)
def _reuse_recipes_and_programs():
    from configs import loading
    from tests.support.reuse import composed, programs_for
    from trainers.runner import lifecycle

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loading, "_compose", composed)
        patch.setattr(lifecycle, "Programs", programs_for)
        yield


@pytest.fixture(scope="module", autouse=True)
def _bound_compiled_programs():
    from tests.support.reuse import drop_programs_if_many

    drop_programs_if_many()
