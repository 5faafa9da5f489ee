"""A stand-in for the Cloud TPU API, and the `gcloud` that tests put on the PATH: `tpu_api.py FOLDER ARGUMENT…`.

With `real_gcloud` in its state it serves the API on loopback and runs that program against it; otherwise it imitates
the few commands that the launcher uses. The state is a file, so each call can have a network namespace of its own.
Imports are late because this starts hundreds of times.
"""

import fcntl
import json
import os
import sys

PROJECT, ZONE = "my-project", "us-east5-b"
# Google's wording, as users have reported it.
NO_QUOTA = "Quota limit 'TPUV5sLitepodPerProjectPerZoneForTPUAPI' has been exceeded. Limit: 0 in zone us-east5-b."
_CODES = {"INVALID_ARGUMENT": 400, "PERMISSION_DENIED": 403, "NOT_FOUND": 404, "ALREADY_EXISTS": 409}
_CODES |= {"RESOURCE_EXHAUSTED": 429, "FAILED_PRECONDITION": 400}
_WORKERS = {"v5litepod-8": 1, "v4-16": 2, "v5p-16": 2, "v6e-8": 1, "v5litepod-16": 4}


class State(dict):
    """`with State(folder) as state:` reads, locks and writes it."""

    def __init__(self, folder):
        self.folder = str(folder)

    def __enter__(self):
        self._file = open(f"{self.folder}/state.json", "a+")
        fcntl.flock(self._file, fcntl.LOCK_EX)
        self._file.seek(0)
        self.update(json.loads(self._file.read() or '{"requests": {}, "calls": [], "created": [], "faults": {}}'))
        return self

    def __exit__(self, *_):
        self._file.truncate(0)
        self._file.write(json.dumps(self))
        self._file.close()


class ApiError(Exception):
    pass


def addresses(request):
    count = _WORKERS[request["tpu"]["nodeSpec"][0]["node"]["acceleratorType"]]
    return [f"127.0.0.{20 - number}" for number in range(count)]  # not in the workers' order


def wipe_workers(folder):
    """End the workers' processes, and take away their disks. They are kept aside for tests to search."""
    import contextlib
    import glob
    import signal

    for file in glob.glob(f"{glob.escape(str(folder))}/workers/*/horizonlm-job/state.json"):
        with open(file) as stream, contextlib.suppress(ProcessLookupError, FileNotFoundError):
            if (state := json.load(stream))["state"] == "running" and is_in(state["pid"], folder):
                os.killpg(state["pid"], signal.SIGKILL)
    if os.path.exists(f"{folder}/workers"):
        os.rename(f"{folder}/workers", f"{folder}/wiped-{len(os.listdir(folder))}")


def is_in(pid, folder):
    """Whether the process is still one of ours, and not another with the same id."""
    return os.readlink(f"/proc/{pid}/cwd").startswith(f"{os.path.realpath(folder)}/")


def answer(folder, method, zone, collection, name, body=None):
    with State(folder) as state:
        requests, faults = state["requests"], state["faults"]
        if zone != ZONE:
            raise ApiError("PERMISSION_DENIED", f"Permission denied on 'locations/{zone}' (or it may not exist).")
        if method == "POST":
            return _create(state, name, body)
        if collection == "nodes":
            request = next((r for r in requests.values() if r["tpu"]["nodeSpec"][0]["nodeId"] == name), None)
            if request and request["state"]["state"] == "ACTIVE":
                endpoints = [{"ipAddress": address} for address in addresses(request)]
                node = {"state": state["node"], "health": state["health"], "networkEndpoints": endpoints}
                return {"id": "1", "apiVersion": "V2"} | node
        elif name in requests and method == "DELETE":
            del requests[name]
            wipe_workers(folder)
            return {}
        elif name in requests:
            if requests[name]["state"]["state"] == "WAITING_FOR_RESOURCES" and not faults.get("no_capacity"):
                seen = json.loads(json.dumps(requests[name]))
                activate(state, name)
                return seen
            return requests[name]
        raise ApiError("NOT_FOUND", f"Resource 'projects/{PROJECT}/locations/{zone}/{collection}/{name}' was not found")


def _create(state, name, body):
    accelerator = body["tpu"]["nodeSpec"][0]["node"]["acceleratorType"]
    if name in state["requests"]:
        raise ApiError("ALREADY_EXISTS", f"Resource '{name}' already exists")
    if state["faults"].get("no_quota"):
        raise ApiError("RESOURCE_EXHAUSTED", NO_QUOTA)
    if accelerator not in _WORKERS:
        raise ApiError("INVALID_ARGUMENT", f"the accelerator {accelerator} was not found in zone {ZONE}")
    state["created"].append(body)
    state["requests"][name] = body | {"state": {"state": "WAITING_FOR_RESOURCES"}}
    return state["requests"][name]


def activate(state, name):
    request = state["requests"][name]
    if message := state["faults"].pop("request_fails", None):
        request["state"] = {"state": "FAILED", "failedData": {"error": {"code": 8, "message": message}}}
        return
    request["state"], state["node"], state["health"] = {"state": "ACTIVE"}, "READY", "HEALTHY"
    for address in addresses(request):
        os.makedirs(f"{state.folder}/workers/{address}")


def imitate_gcloud(folder, arguments):
    flags = dict(argument.partition("=")[::2] for argument in arguments if argument.startswith("--"))
    _, _, group, verb, *names = (each for each in arguments if not each.startswith("--") and each != "alpha")
    zone, name = flags["--zone"], names[-1].rstrip(":").rpartition("@")[2]
    try:
        if verb == "create":
            node = {"acceleratorType": flags["--accelerator-type"], "runtimeVersion": flags["--runtime-version"]}
            node["description"] = flags["--description"]
            body = {"tpu": {"nodeSpec": [{"nodeId": flags["--node-id"], "node": node}]}}
            body |= {"spot": {}} if "--spot" in flags else {"reservationName": "-"} if "--reserved" in flags else {}
            answer(folder, "POST", zone, "queuedResources", name, body)
            return 0
        collection = "nodes" if group == "tpu-vm" else "queuedResources"
        found = answer(folder, "DELETE" if verb == "delete" else "GET", zone, collection, name)
    except ApiError as error:
        return f"ERROR: (gcloud.compute.tpus.{group}.{verb}) {error.args[0]}: {error.args[1]}"
    if verb in ("describe", "delete"):
        print(json.dumps(found))
        return 0
    hosts = [endpoint["ipAddress"] for endpoint in found["networkEndpoints"]]
    hosts = hosts if flags["--worker"] == "all" else [hosts[int(flags["--worker"])]]
    commands = [
        ["ssh", f"me@{host}", "--", flags["--command"]] if verb == "ssh" else ["scp", *names[:-1], f"me@{host}:"]
        for host in hosts
    ]
    children = [os.posix_spawnp(command[0], command, os.environ) for command in commands]
    status = max([os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children])
    if status == 255:
        return f"ERROR: (gcloud.compute.tpus.tpu-vm.{verb}) [/usr/bin/{verb}] exited with return code [255]."
    return status


def serve(folder):
    import threading
    from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
    from urllib.parse import parse_qs, urlsplit

    def route(method, url, body):
        parts, query = url.path.strip("/").split("/"), parse_qs(url.query)
        if parts[0] == "compute":
            with open(f"{folder}/home/.ssh/google_compute_engine.pub") as key:
                entry = f"horizonlm:{key.read().strip()} horizonlm"
            return {"name": PROJECT, "commonInstanceMetadata": {"items": [{"key": "ssh-keys", "value": entry}]}}
        assert parts[:4] == ["v2", "projects", PROJECT, "locations"], url
        zone, collection, name = parts[4], parts[5], parts[6] if parts[6:] else query["queuedResourceId"][0]
        operation = {"name": f"projects/{PROJECT}/locations/{zone}/operations/1", "done": True}
        if collection == "operations":
            return operation
        if name.endswith(":getGuestAttributes"):
            raise ApiError("NOT_FOUND", "The workers publish no host keys.")
        if method == "DELETE" and query.get("force", [""])[0].lower() != "true":
            raise ApiError("FAILED_PRECONDITION", "The queued resource may have nodes.")
        found = answer(folder, method, zone, collection, name, body)
        return found if method == "GET" else operation

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length") or 0)) or "{}")
            try:
                code, reply = 200, route(self.command, urlsplit(self.path), body)
            except ApiError as error:
                code = _CODES[error.args[0]]
                reply = {"error": {"code": code, "status": error.args[0], "message": error.args[1]}}
            self.send_response(code)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        do_GET = do_POST = do_DELETE = respond

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"


def run_real_gcloud(folder, program, arguments):
    import socket
    import struct
    import subprocess

    assert [name for _, name in socket.if_nameindex()] == ["lo"], "gcloud must be able to reach nothing but loopback"
    with socket.socket() as control:
        fcntl.ioctl(control, 0x8914, struct.pack("16sH14x", b"lo", 1))  # SIOCSIFFLAGS: up
    url = serve(folder)
    endpoints = {
        "CLOUDSDK_API_ENDPOINT_OVERRIDES_TPU": f"{url}/",
        "CLOUDSDK_API_ENDPOINT_OVERRIDES_COMPUTE": f"{url}/compute/v1/",
    }
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    return subprocess.run([program, *arguments], env=environment | endpoints).returncode


def main(folder, *arguments):
    with State(folder) as state:
        state["calls"].append(["gcloud", *arguments])
        program, is_offline = state.get("real_gcloud"), state["faults"].get("offline")
    if is_offline:
        return "ERROR: gcloud crashed (ConnectionError): Max retries exceeded"
    return run_real_gcloud(folder, program, arguments) if program else imitate_gcloud(folder, arguments)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
