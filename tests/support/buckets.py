"""Buckets on loopback: moto's S3 server, a Cloud Storage emulator, and SeaweedFS, which is a real S3 server."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import fsspec
import pytest

from horizonlm_base import location
from horizonlm_store import lease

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
    port = free_port() if scheme == "s3" else int(os.environ["TENSORSTORE_GCS_HTTP_URL"].rpartition(":")[2])
    variable, arguments = SERVERS[scheme]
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
            _wait_for(port)
            forget_clients()
            if scheme == "s3":
                fsspec.filesystem("s3").mkdir("runs")
                patch.setattr(fsspec.get_filesystem_class("s3"), "retries", 1)
            yield server
        finally:
            server.kill()


@contextlib.contextmanager
def seaweedfs(folder):
    """With the bucket `runs`. Gives its port."""
    weed = Path(__file__).parents[2] / ".venv/weed/bin/weed"
    assert weed.exists(), "SeaweedFS is not installed: run scripts/test --slow"
    names = [f"-{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    with contextlib.ExitStack() as held:
        ports = [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in names]
    options = [f"{name}={port}" for name, port in zip(names, ports, strict=True)]
    options += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0"]
    options += [
        "-master.raftHashicorp",
        "-master.electionTimeout=1s",
        "-master.volumeSizeLimitMB=2000",
        "-volume.max=99",
    ]
    folder.mkdir()
    with pytest.MonkeyPatch.context() as patch, (folder / "log").open("w") as log:
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{ports[0]}")
        patch.setenv("AWS_ACCESS_KEY_ID", "test-key-id")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "test-secret-key")
        with subprocess.Popen([weed, "server", "-s3", f"-dir={folder}", *options], cwd=folder, stderr=log) as server:
            try:
                _wait_for(ports[0])
                forget_clients()
                fsspec.filesystem("s3").mkdir("runs")
                yield ports[0]
            finally:
                server.kill()


def _wait_for(port):
    for _ in range(600):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.1)
    raise TimeoutError(f"nothing listens on port {port}")


@contextlib.contextmanager
def delayed(port, seconds):
    """Gives the address of a proxy that holds back all that a client sends."""

    async def pass_on(reader, writer, delay):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(2**20):
                await asyncio.sleep(delay)
                writer.write(data)

    async def connect(reader, writer):
        answers, requests = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(pass_on(reader, requests, seconds), pass_on(answers, writer, 0))

    async def serve():
        async with await asyncio.start_server(connect, sock=listener):
            await asyncio.to_thread(done.wait)

    listener, done = socket.create_server(("127.0.0.1", 0)), threading.Event()
    threading.Thread(target=asyncio.run, args=(serve(),), daemon=True).start()
    try:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    finally:
        done.set()
