import pytest

from horizonlm_base.errors import UserError
from configs.schema import DistributedConfig
from sharding.distributed import startup_arguments

EXPLICIT = {"JAX_COORDINATOR_ADDRESS": "127.0.0.1:1", "JAX_NUM_PROCESSES": "2", "JAX_PROCESS_ID": "1"}


@pytest.fixture
def arguments_in(monkeypatch):
    def arguments(environment, **keys):
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        return startup_arguments(DistributedConfig(**keys))

    return arguments


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, None),
        ({"SLURM_STEP_NUM_TASKS": "1"}, None),
        ({"SLURM_STEP_NUM_TASKS": "16"}, {"cluster_detection_method": "slurm"}),
        ({"JAX_PLATFORMS": "", "TPU_WORKER_HOSTNAMES": "a,b"}, {"cluster_detection_method": None}),
        (
            EXPLICIT,
            {"coordinator_address": "127.0.0.1:1", "num_processes": 2, "process_id": 1}
            | {"cluster_detection_method": "deactivate"},
        ),
    ],
)
def test_auto_recognises_a_job_and_asks_nobody_on_a_single_machine(environment, expected, arguments_in):
    assert arguments_in(environment) == expected
    assert arguments_in(environment, initialize=False) is None


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"JAX_NUM_PROCESSES": "2"}, "also needs distributed.coordinator_address"),
        (EXPLICIT | {"JAX_PROCESS_ID": "2"}, "counts from 0"),
        (EXPLICIT | {"JAX_PROCESS_ID": "one"}, "whole number"),
    ],
)
def test_incomplete_settings_are_refused(environment, message, arguments_in):
    with pytest.raises(UserError, match=message):
        arguments_in(environment)
