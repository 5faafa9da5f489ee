"""conda-forge's llama.cpp and Ollama, each with one thread and on loopback."""

import contextlib
import json
import os
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import gguf
import numpy as np

from tests.support.buckets import free_port

_EXACT = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}


def program(name):
    file = Path(sys.prefix, "ollama" if name == "ollama" else "llama-server", "bin", name)
    assert file.exists(), f"{name} is not installed: run scripts/test --peer"
    return file


def run(name, *arguments, **environment):
    command = [program(name), *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | _ONE_THREAD | environment, capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]


def logits(file, text, context):
    """The tokens of `text`, and the logits after each."""
    out = file.with_name("results.gguf")
    run("llama-results", "-m", file, "-p", text, "-o", out, "-c", context, "-t", 1, *_EXACT)
    arrays = {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(out).tensors}
    return arrays["tokens"], arrays["logits"].reshape(len(arrays["tokens"]), -1)


@contextlib.contextmanager
def _serving(command, port, log, ready, **environment):
    """Gives a function that posts to it."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(path, **body):
        request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", json.dumps(body).encode() if body else None)
        with opener.open(request, timeout=120) as answer:
            return json.load(answer)

    post.address, environment = f"http://127.0.0.1:{port}", os.environ | _ONE_THREAD | environment
    with log.open("w") as out, subprocess.Popen(map(str, command), stdout=out, stderr=out, env=environment) as server:
        try:
            for _ in range(1200):
                assert server.poll() is None, log.read_text(errors="replace")[-3000:]
                with contextlib.suppress(OSError):
                    post(ready)
                    break
                time.sleep(0.05)
            yield post
        finally:
            server.terminate()


def llama_server(file, *more):
    port, options = free_port(), ["-c", 512, "-t", 1, "-np", 1, "--no-warmup", "--offline", "--host", "127.0.0.1"]
    return _serving(
        [program("llama-server"), "-m", file, "--port", port, *options, *more],
        port,
        file.with_suffix(".log"),
        "/health",
    )


@contextlib.contextmanager
def ollama(home):
    """Gives a function that creates a model from a Modelfile, and gives one that sends it a chat."""
    port = free_port()
    environment = {"HOME": str(home), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    environment["HTTPS_PROXY"] = os.environ["HF_ENDPOINT"]  # should it still call its makers, it reaches the stand-in

    def create(modelfile):
        run("ollama", "create", "model", "-f", modelfile, **environment)
        options = {"temperature": 0, "num_thread": 1, "num_ctx": 8192, "num_predict": 40}
        return lambda messages, **more: post(
            "/api/chat", model="model", messages=messages, stream=False, options=options, **more
        )

    with _serving([program("ollama"), "serve"], port, home / "ollama.log", "/api/version", **environment) as post:
        yield create
