"""The script that runs on each TPU worker: `python3 horizonlm-worker.py install|start|status|stop|kill|abort|log`.

It is copied to the home folder and run by the VM image's own Python, so it may use only the standard library of Python
3.8. gcloud runs a command again when the connection drops, so each command is safe to repeat.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

SCRIPT, BUNDLE, START_FILE = "horizonlm-worker.py", "horizonlm-bundle.tar.gz", "horizonlm-order.json"
FOLDER = Path("horizonlm-job").absolute()
"""The run works in this folder. A launch replaces only `shipped` in it."""
SHIPPED = "shipped"
CODE, RECIPE, INSTALL_SETTINGS = f"{SHIPPED}/code", f"{SHIPPED}/recipe.yaml", f"{SHIPPED}/needs.json"
STOP_SECONDS = 600

_LOG, _STATE, _OUTCOME = FOLDER / "log", FOLDER / "state.json", FOLDER / "outcome"
_RUN_LOCK, _STOP_MARK, _RUN_FOLDERS = FOLDER / "run.lock", FOLDER / "stop", FOLDER / "run_folders.json"
_PYTHON = "3.12"
_TAIL_BYTES = 1200  # This keeps a report within one write to the pipe that all workers share.


def main(command: str, *arguments: str) -> None:
    FOLDER.mkdir(mode=0o700, exist_ok=True)
    if command == "log":
        print_log(*arguments)
        return
    if command != "status":
        {"install": install, "start": start, "stop": stop, "kill": kill, "abort": abort}[command]()
    sys.stdout.buffer.write(json.dumps(report(), ensure_ascii=False).encode(errors="replace"))


def report() -> dict[str, Any]:
    # Test the lock first: the state is final by the time that the lock is free.
    running, state = is_running(), _read(_STATE, {})
    if running:
        state.update(state="running", detail="")
    elif _STOP_MARK.exists() and state.get("state") != "finished":
        state.update(state="cancelled", detail=state.get("detail", ""))
    elif state.get("state") == "running" and state["boot"] != _boot_id():
        state.update(state="interrupted", detail="the worker restarted")
    elif state.get("state") == "running":
        state.update(state="failed", detail="its processes were killed")
    with _LOG.open("ab+") as log:
        size = log.seek(0, os.SEEK_END)
        log.seek(max(0, size - _TAIL_BYTES))
        tail = log.read().decode(errors="replace")
    results = [folder for folder in _read(_RUN_FOLDERS, []) if any(Path(folder).glob("[!.]*"))]
    shown = {key: state[key] for key in ("state", "detail", "name", "config_id", "bundle_id") if key in state}
    return dict(shown, log_bytes=size, tail=tail, results=results)


def is_running() -> bool:
    with _RUN_LOCK.open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def install() -> None:
    with (FOLDER / "install.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if is_running():
            return
        for file in (_STATE, _STOP_MARK):
            file.unlink(missing_ok=True)
        try:
            _unpack()
            settings = _read(FOLDER / INSTALL_SETTINGS, {})
            if not (FOLDER / CODE / ".venv/bin/pip").exists():
                _create_environment()
            _run("bash", FOLDER / CODE / "scripts/setup", *settings["extras"])
            # A folder that only looks shared would be deleted with the slice.
            if settings["mount"] and os.stat(settings["mount"]).st_dev == FOLDER.stat().st_dev:
                raise OSError(f"--mount {settings['mount']} is on the worker's own disk: nothing is mounted there")
            # Only a run that outlives this worker will be installed again.
            if run_dir := settings["lasting_run_dir"]:
                project = f"--editable=.[{','.join(settings['extras'])}]"
                _run(".venv/bin/python", "-m", "tools.tpu.pin_versions", run_dir, project, cwd=FOLDER / CODE)
        except (OSError, subprocess.CalledProcessError) as error:
            _write(_STATE, {"state": "failed", "detail": f"while installing: {error}"})


def _unpack() -> None:
    if not os.path.exists(BUNDLE):
        return
    environment, aside = FOLDER / CODE / ".venv", FOLDER / "venv"
    if environment.exists():
        environment.rename(aside)
    if (FOLDER / SHIPPED).exists():
        shutil.rmtree(FOLDER / SHIPPED)
    _run("tar", "--extract", "--gzip", "--touch", "--no-same-owner", "--file", BUNDLE, "--directory", FOLDER)
    if aside.exists():
        aside.rename(environment)
    os.remove(BUNDLE)


def _create_environment() -> None:
    """Create a virtual environment with uv, which fetches a newer Python than the image's without root."""
    uv = shutil.which("uv") or FOLDER / "uv/bin/uv"
    if not os.path.exists(uv):
        _run(sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--target", FOLDER / "uv", "uv")
    _run(uv, "venv", "--clear", "--seed", "--no-project", "--python", _PYTHON, FOLDER / CODE / ".venv")


def _run(*command: str | Path, cwd: Path | None = None) -> None:
    with _LOG.open("ab") as log:
        subprocess.run(list(map(str, command)), cwd=cwd, stdin=subprocess.DEVNULL, stdout=log, stderr=log, check=True)


def start() -> None:
    """Start the trainer under a detached process, which holds the run lock until the trainer has ended."""
    settings = _read(Path(START_FILE), None)
    Path(START_FILE).unlink(missing_ok=True)  # From here on, the tokens are in memory only.
    if settings is None or is_running() or _STOP_MARK.exists():
        return
    if settings["run_folder"]:
        folder = str(FOLDER / os.path.expanduser(settings["run_folder"]))
        _write(_RUN_FOLDERS, sorted({*_read(_RUN_FOLDERS, []), folder}))
    with _RUN_LOCK.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        started, announce = os.pipe()
        if os.fork():
            os.close(announce)
            os.read(started, 1)
            return
        try:
            _detach()
            _run_trainer(settings, lock.fileno(), announce)
        except Exception:
            traceback.print_exc()
            _write(_STATE, {"state": "failed", "detail": "could not be started"})
        finally:
            os._exit(0)


def _detach() -> None:
    os.setsid()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for descriptor in (1, 2):
        os.dup2(os.open(_LOG, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), descriptor)
    # A shutdown signals every process, and this one has to outlast the run's last save. Children would inherit SIG_IGN.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)


def _run_trainer(settings: dict[str, Any], lock: int, announce: int) -> None:
    """Run the trainer, and record how it ends."""
    _OUTCOME.unlink(missing_ok=True)
    os.write(1, f"--- {time.strftime('%Y-%m-%d %H:%M:%S %Z')}: starting {settings['name']}\n".encode())
    environment = {"PYTHONUNBUFFERED": "1", **os.environ, **settings["environment"]}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(FOLDER / CODE), environment.get("PYTHONPATH")]))
    environment["HORIZONLM_OUTCOME_FILE"] = str(_OUTCOME)
    trainer = subprocess.Popen(
        [FOLDER / CODE / ".venv/bin/python", "-m", "trainers.run", f"recipe={RECIPE}"],
        cwd=FOLDER,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        pass_fds=[lock],
        start_new_session=True,
    )
    state = {key: settings[key] for key in ("name", "config_id", "bundle_id")}
    _write(_STATE, dict(state, state="running", pid=trainer.pid, boot=_boot_id()))
    os.close(announce)
    copier = threading.Thread(target=_copy_to_log, args=(trainer.stdout, settings["hidden"]), daemon=True)
    copier.start()
    status = trainer.wait()
    with contextlib.suppress(ProcessLookupError):  # End any data workers that it left behind.
        os.killpg(trainer.pid, signal.SIGKILL)
    copier.join(timeout=5)
    _write(_STATE, dict(state, **_final_state(status)))


def _copy_to_log(output: IO[bytes], secrets: list[str]) -> None:
    for line in output:
        for secret in secrets:
            line = line.replace(os.fsencode(secret), b"<hidden>")
        with contextlib.suppress(OSError):  # A full disk must not block the run on this pipe.
            os.write(1, line)


def _final_state(status: int) -> dict[str, str]:
    outcome, _, reason = (_OUTCOME.read_text().strip() if _OUTCOME.exists() else "").partition(": ")
    if status == 0 and outcome in ("finished", "stopped"):
        return {"state": outcome, "detail": reason and f"saved on {reason}"}
    if status < 0:
        name = signal.Signals(-status).name
        return {"state": "interrupted" if name == "SIGTERM" else "failed", "detail": f"ended by {name}"}
    return {"state": "failed", "detail": f"exit status {status}" + ("" if status else " without an outcome")}


def stop() -> None:
    _STOP_MARK.touch()  # Without the mark, a supervisor would take this for a preemption.
    _signal_and_wait(os.kill, signal.SIGTERM)


def kill() -> None:
    _STOP_MARK.touch()
    abort()


def abort() -> None:
    """Kill what is left of a broken run, without marking it as stopped by the user."""
    _signal_and_wait(os.killpg, signal.SIGKILL)


def _signal_and_wait(send: Callable[[int, int], None], number: int) -> None:
    Path(START_FILE).unlink(missing_ok=True)
    if is_running() and (pid := _read(_STATE, {}).get("pid")):
        with contextlib.suppress(ProcessLookupError):
            send(pid, number)
    deadline = time.monotonic() + STOP_SECONDS
    while is_running() and time.monotonic() < deadline:
        time.sleep(0.05)


def print_log(lines: str, follow: str = "") -> None:
    pid = _read(_STATE, {}).get("pid") if follow and is_running() else None
    _LOG.touch()
    os.execvp("tail", ["tail", f"--lines={lines}", *(["--follow", f"--pid={pid}"] if pid else []), str(_LOG)])


def _boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text()


def _read(file: Path, default: Any) -> Any:
    try:
        return json.loads(file.read_text())
    except FileNotFoundError:
        return default


def _write(file: Path, value: Any) -> None:
    partial = file.with_suffix(".partial")
    with partial.open("w") as stream:
        json.dump(value, stream)
        stream.flush()
        os.fsync(stream.fileno())
    partial.replace(file)


if __name__ == "__main__":
    main(*sys.argv[1:])
