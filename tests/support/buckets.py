"""Buckets on loopback: moto's S3 server and a Cloud Storage emulator."""

import contextlib
import socket
import subprocess
import sys
import time

import fsspec
import pytest

from trainers.storage import lease, location

SERVERS = {
    "s3": ("AWS_ENDPOINT_URL", ["moto.server", "-H", "127.0.0.1", "-p", "{port}"]),
    "gs": (
        "STORAGE_EMULATOR_HOST",
        ["gcp_storage_emulator", "start", "--host=127.0.0.1", "--port={port}", "--in-memory", "--default-bucket=runs"],
    ),
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def forget_clients():
    location._filesystem.cache_clear()
    for scheme in SERVERS:
        fsspec.get_filesystem_class(scheme).clear_instance_cache()


@contextlib.contextmanager
def bucket_server(scheme):
    port, (variable, arguments) = free_port(), SERVERS[scheme]
    command = [sys.executable, "-m", *(argument.format(port=port) for argument in arguments)]
    with (
        pytest.MonkeyPatch.context() as patch,
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server,
    ):
        try:
            patch.setenv(variable, f"http://127.0.0.1:{port}")
            patch.setenv("AWS_ACCESS_KEY_ID", "test-key-id")
            patch.setenv("AWS_SECRET_ACCESS_KEY", "test-secret-key")
            patch.setattr(lease, "HEARTBEAT_SECONDS", 0.3)
            for _ in range(300):
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            forget_clients()
            if scheme == "s3":
                fsspec.filesystem("s3").mkdir("runs")
                patch.setattr(fsspec.get_filesystem_class("s3"), "retries", 1)
            yield server
        finally:
            server.kill()
