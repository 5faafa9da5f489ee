"""A user's machine and a TPU pod, as folders. Each worker is a home folder in which the remote commands really run."""

import contextlib
import fcntl
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time

import tools.tpu
from tests.support import background, tpu_api
from tests.support.runs import ROOT, Outcome, call
from tests.support.tpu_api import PROJECT, ZONE, State

GCLOUD = ROOT / ".venv" / "gcloud" / "bin" / "gcloud"
PYTHON = os.path.realpath(sys.executable)

# Like sshd, this hands the joined words to a shell, in the home folder and with none of the client's environment.
_SSH = """
while [ "$1" != -- ]; do host=${1#*@}; shift; done; shift
[ ! -e "$POD/firewall" ] && cd "$POD/workers/$host" 2>/dev/null || exit 255
exec env -i HOME="$PWD" PATH="$POD/worker-bin:/usr/bin:/bin" SSH_CONNECTION="127.0.0.1 50000 $host 22" \\
  bash -c ". '$POD/profile'; $*"
"""
_SCP = """
for word; do case $word in *@*:) host=${word#*@}; home="$POD/workers/${host%:}";; esac; done
[ ! -e "$POD/firewall" ] && [ -d "$home" ] || exit 255
for word; do case $word in horizonlm-*) cp "$word" "$home/" && stat -c '%n %a' "$word" >> "$POD/copied";; esac; done
"""
# In place of the downloads of Python and of the packages: the tests' own interpreter, and a pip that takes notes.
UV = f"""
for folder; do :; done
echo "$*" >> "$HOME/uv-calls"
mkdir -p "$folder/bin"
printf '#!/bin/sh\\nexec %s "$@"\\n' {shlex.quote(shlex.quote(sys.executable))} > "$folder/bin/python"
cat > "$folder/bin/pip" <<'END'
#!/bin/sh
echo "$*" >> "$HOME/pip-calls"
if [ -e "$HOME/../../no-index" ]; then echo "ERROR: No matching distribution found for libtpu"; exit 1; fi
case "$*" in
  freeze*) cat "$HOME/installed";;
  *--requirement*) cp "$4" "$HOME/installed";;
  *) [ ! -e "$HOME/../../newest" ] || cp "$HOME/../../newest" "$HOME/installed";;
esac
END
chmod +x "$folder/bin/python" "$folder/bin/pip"
"""
# In place of the trainer. It does what the test last wrote to `cue`, and keeps the trainer's promises about its exit.
_JOB = """
import json, os, signal, sys, time

signals, pod, home = [], os.environ["POD"], os.environ["HOME"]
signal.signal(signal.SIGTERM, lambda *_: signals.append(1))
recipe, worker = open(sys.argv[1].removeprefix("recipe=")).read(), os.environ["JAX_PROCESS_ID"]
print(f"token {os.environ.get('HF_TOKEN')}\\n" + "a long summary\\n" * 50 * (worker == "1"), end="")
with open(f"{pod}/starts", "a") as starts:
    starts.write(json.dumps({"worker": worker, "recipe": recipe, "environment": dict(os.environ)}) + "\\n")
while True:
    cue = "stopped: SIGTERM" if signals else open(f"{pod}/cue").read()
    if cue == f"fail {worker}":
        sys.exit("error: the loss is not finite")
    if cue.startswith(("finished", "stopped")):
        os.makedirs("results", exist_ok=True)
        open("results/metrics.jsonl", "w").close()
        with open(os.environ["HORIZONLM_OUTCOME_FILE"], "w") as outcome:
            outcome.write(cue + "\\n")
        print("the last line")
        break
    time.sleep(0.02)
"""
CONFIG = (
    "name=mine",
    "recipe=horizon",
    "initialization=gs://models/tiny",
    "data.dataset.path=builtin:orders",
)
POD = ("--tpu", "v4-16", "--bucket", "gs://runs")
ONE_HOST = ("--tpu", "v5e-8", "trainer.run_dir=results")


def write_script(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(f"#!/bin/sh\n{text}\n")
    file.chmod(0o755)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


class Pod:
    def __init__(self, folder, monkeypatch, real_gcloud=False):
        self.folder, self.checkout = folder, folder / "my checkout"
        self.poll = "0.02"
        self._write_programs(real_gcloud)
        self._write_checkout()
        self.cue("go on")
        self.set_worker_environment()
        for name in [name for name in os.environ if name.startswith(("CLOUDSDK_", "SSH_", "GIT_"))]:
            monkeypatch.delenv(name)
        for name, value in self._user_environment().items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.chdir(self.checkout)
        self.git("init", "--quiet")
        self.git("add", ".")

    def _write_programs(self, real_gcloud):
        pod = f"POD={shlex.quote(str(self.folder))}"
        gcloud = shlex.join([PYTHON, "-I", "-S", tpu_api.__file__, str(self.folder)])
        if real_gcloud:
            assert GCLOUD.exists(), "gcloud is not installed: run scripts/test --peer"
            gcloud = f"unshare --map-root-user --net {gcloud}"
            (keys := self.folder / "home" / ".ssh").mkdir(parents=True)
            (keys / "google_compute_engine").write_text("a stand-in")
            (keys / "google_compute_engine.pub").write_text("ssh-rsa AAAA")
            (self.folder / "token").write_text("a-stand-in")
            with State(self.folder) as state:
                state["real_gcloud"] = str(GCLOUD)
        programs = {"gcloud": f'exec {gcloud} "$@"', "ssh": pod + _SSH, "scp": pod + _SCP}
        for name, text in (programs | {"ssh-keygen": "echo 3072 SHA256:key", "ssh-add": "echo SHA256:key"}).items():
            write_script(self.folder / "bin" / name, text)
        write_script(self.folder / "worker-bin" / "uv", UV)
        (self.folder / "worker-bin" / "python3").symlink_to(PYTHON)

    def _write_checkout(self):
        files = {"trainers/__init__.py": "", "trainers/run.py": _JOB, "pyproject.toml": ""}
        # The real `pin_versions` would write to the run folder, which is mostly a bucket that does not exist.
        files |= {"tools/tpu/__init__.py": "", "tools/tpu/pin_versions.py": ""}
        for name, text in (files | {".gitignore": "local_data/\n"}).items():
            (self.checkout / name).parent.mkdir(parents=True, exist_ok=True)
            (self.checkout / name).write_text(text)
        (self.checkout / "scripts").mkdir()
        shutil.copy(ROOT / "scripts" / "setup", self.checkout / "scripts")

    def _user_environment(self):
        (self.folder / "tmp").mkdir()
        return {
            "PATH": f"{self.folder / 'bin'}:{os.environ['PATH']}",
            "HOME": self.folder / "home",
            "TMPDIR": self.folder / "tmp",
            "USER": "me",
            "CLOUDSDK_CONFIG": self.folder / "gcloud-config",
            "CLOUDSDK_CORE_PROJECT": PROJECT,
            "CLOUDSDK_AUTH_ACCESS_TOKEN_FILE": self.folder / "token",
            "CLOUDSDK_CORE_CHECK_GCE_METADATA": "false",
            "CLOUDSDK_CORE_DISABLE_USAGE_REPORTING": "true",
            "CLOUDSDK_COMPONENT_MANAGER_DISABLE_UPDATE_CHECK": "true",
            "CLOUDSDK_SURVEY_DISABLE_PROMPTS": "true",
        }

    def set_worker_environment(self, **variables):
        lines = [
            f"export {name}={shlex.quote(str(value))}" for name, value in ({"POD": self.folder} | variables).items()
        ]
        (self.folder / "profile").write_text("\n".join([*lines, "export JAX_PROCESS_ID=$((20 - ${HOME##*.}))"]))

    def git(self, *arguments):
        user = ("-c", "user.name=Me", "-c", "user.email=me@example.com")
        return subprocess.run(["git", *user, *arguments], check=True, capture_output=True, text=True).stdout

    def launch(self, *arguments, config=CONFIG):
        return call(tools.tpu.main, ["launch", "--zone", ZONE, "--poll", self.poll, *config, *arguments])

    def command(self, verb, *arguments, name="mine"):
        return call(tools.tpu.main, [verb, name, "--zone", ZONE, *arguments])

    def supervisor(self, *arguments, config=CONFIG):
        return self.process("launch", "--poll", self.poll, "--supervise", *config, *arguments)

    @contextlib.contextmanager
    def process(self, *arguments):
        out, err = self.folder / "out", self.folder / "err"
        process = background.start("tools.tpu", [*arguments, "--zone", ZONE], out, err)
        try:
            yield Background(process, out, err)
        finally:
            process.kill()
            process.join()

    def cue(self, text):
        (self.folder / "cue.new").write_text(text)
        (self.folder / "cue.new").replace(self.folder / "cue")

    def starts(self):
        file = self.folder / "starts"
        return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []

    def wait_for_starts(self, count):
        wait_until(lambda: len(self.starts()) >= count)

    def state(self):
        with State(self.folder) as state:
            return state

    def set_faults(self, **faults):
        with State(self.folder) as state:
            state["faults"] = faults

    def add_slice(self, accelerator="v4-16", node="their-node"):
        """One that somebody created by hand."""
        spec = {"nodeId": node, "node": {"acceleratorType": accelerator, "runtimeVersion": "tpu-ubuntu2204-base"}}
        with State(self.folder) as state:
            state["requests"]["mine"] = {"tpu": {"nodeSpec": [spec]}}
            tpu_api.activate(state, "mine")

    def home(self, worker):
        return self.folder / "workers" / f"127.0.0.{20 - worker}"

    def signal(self, worker, number):
        pid = json.loads((self.home(worker) / "horizonlm-job" / "state.json").read_text())["pid"]
        assert tpu_api.is_in(pid, self.folder)
        os.kill(pid, number)

    def is_running(self, worker):
        with (self.home(worker) / "horizonlm-job" / "run.lock").open() as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def preempt(self, notice_to=(), workers=2, initiator="SERVICE"):
        """The API stands still meanwhile, so a supervisor cannot start the run again between notice and loss."""
        with State(self.folder) as state:
            for worker in notice_to:
                self.signal(worker, signal.SIGTERM)
            if notice_to:
                wait_until(lambda: not any(map(self.is_running, range(workers))), 120)
            for request in state["requests"].values():
                request["state"] = {"state": "SUSPENDED", "stateInitiator": initiator}
            tpu_api.wipe_workers(self.folder)

    def close(self):
        tpu_api.wipe_workers(self.folder)


class Background:
    def __init__(self, process, out, err):
        self.process, self._out, self._err = process, out, err

    def wait_for(self, text, count=1, seconds=60):
        def has_come():
            has_ended, output = not self.process.is_alive(), self._out.read_text() + self._err.read_text()
            assert output.count(text) >= count or not has_ended, output
            return output.count(text) >= count

        wait_until(has_come, seconds)

    def outcome(self, seconds=60):
        self.process.join(seconds)
        return Outcome(self.process.exitcode, self._out.read_text(), self._err.read_text())
