"""Starting an engine on loopback, and stopping it with all its children however the job ends."""

import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL, PIPE

import psutil

from shared import console
from shared.engines.client import Client, RequestError
from shared.engines.install import require_python
from shared.engines.settings import API_KEY_VARIABLE, EngineSettings
from shared.errors import InputError, OutsideError
from shared.models import ModelSource

_CPU_STAND_INS = Path(__file__).with_name("cpu")
_MODULES = {
    "sglang": ["sglang.launch_server", "--model-path"],
    "vllm": ["vllm.entrypoints.cli.main", "serve", "--model"],
}
_CPU_CONTEXT = 4096
_CPU_ARGUMENTS = {
    "sglang": "--device cpu --attention-backend torch_native --disable-overlap-schedule --grammar-backend none "
    "--sleep-on-idle --max-total-tokens 16384 --mem-fraction-static 0.5 --context-length {context}",
    "vllm": """--enforce-eager -cc '{{"custom_ops":["none"]}}' --kv-cache-memory-bytes 536870912 """
    "--gpu-memory-utilization 0.05 --max-model-len {context}",
}
_CPU_ENVIRONMENT = {
    "SGLANG_USE_CPU_ENGINE": "1",
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_USE_V2_MODEL_RUNNER": "0",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TORCH_COMPILE_DISABLE": "1",
}
# No usage reports, and the engines' inner sockets on loopback too.
_PRIVATE = {
    **dict.fromkeys(("DO_NOT_TRACK", "VLLM_NO_USAGE_STATS", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_OFFLINE"), "1"),
    **dict.fromkeys(("VLLM_HOST_IP", "SGLANG_HOST_IP", "MASTER_ADDR"), "127.0.0.1"),
    **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo"),
}
_WITHHELD = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "HF_TOKEN", "VLLM_API_KEY", API_KEY_VARIABLE)
# Reads until this process has gone, which is the one thing that kill -9 cannot prevent.
_WATCHDOG = "import os, sys; sys.stdin.read(); os.killpg(int(sys.argv[1]), 9)"
_STOP_SECONDS = 15
# The last line of a traceback, also behind an engine's own prefix.
_EXCEPTION = re.compile(r"(?:^|\] )([\w.]*(?:Error|Exception): .{1,400})", re.MULTILINE)


@dataclass
class Server:
    name: str
    url: str
    log: Path
    process: subprocess.Popen[bytes]
    watchdog: subprocess.Popen[bytes] | None = None
    kept: bool = False
    log_start: int = 0  # a resumed run appends to its log

    def detach(self) -> None:
        """Leave it running when the job ends."""
        self.kept = True
        if self.watchdog and self.watchdog.poll() is None:
            self.watchdog.kill()
            self.watchdog.communicate()

    def failure(self, what: str) -> OutsideError:
        with self.log.open("rb") as file:
            file.seek(max(self.log_start, self.log.stat().st_size - 2**20))
            text = file.read().decode(errors="replace")
        tail = "\n".join(text[-4000:].splitlines()[-25:])
        # An engine's shutdown often pushes the cause out of the log's end.
        raised = [each for each in dict.fromkeys(_EXCEPTION.findall(text)) if each not in tail][-5:]
        earlier = "".join(f"\nBefore that, it raised {each}" for each in raised)
        return OutsideError(f"{self.name} {what}. The end of {self.log}:\n{tail}{earlier}")

    def check_alive(self) -> None:
        if self.process.poll() is not None:
            raise self.failure(f"died with the code {self.process.returncode}")

    def wait_until_ready(self, seconds: float) -> None:
        deadline, client = time.monotonic() + seconds, Client(self.url)
        while time.monotonic() < deadline:
            self.check_alive()
            with suppress(RequestError):
                client.get("/health", seconds=min(30, seconds))  # other routes answer before the warm-up has ended
                return
            time.sleep(0.5)
        raise self.failure(f"was not ready after {seconds:.0f} s; --start-minutes gives it longer")

    def stop(self) -> None:
        family = []
        with suppress(psutil.Error):
            if self.process.poll() is None:
                family = psutil.Process(self.process.pid).children(recursive=True)
        try:
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(self.process.pid, signal.SIGTERM)
                self.process.wait(_STOP_SECONDS)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            for child in family:
                with suppress(psutil.Error):
                    child.kill()
            self.process.wait()


@contextmanager
def supervised(
    name: str, command: Sequence[str], environment: Mapping[str, str], url: str, log: Path
) -> Iterator[Server]:
    with log.open("ab") as file:
        log_start = file.tell()
        process = subprocess.Popen(
            command, stdin=DEVNULL, stdout=file, stderr=file, env=environment, start_new_session=True
        )
    server = Server(name, url, log, process, log_start=log_start)
    try:
        watch = [sys.executable, "-I", "-S", "-c", _WATCHDOG, str(process.pid)]
        server.watchdog = subprocess.Popen(watch, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True)
        yield server
    except RequestError:
        with suppress(subprocess.TimeoutExpired):
            process.wait(3)
        server.check_alive()  # its log says more than the request that noticed
        raise
    finally:
        if not server.kept:
            server.stop()
        server.detach()


def choose_port(settings: EngineSettings) -> int:
    words = [part for word in shlex.split(settings.engine_args) for part in word.split("=", 1)]
    given = words[words.index("--port") + 1] if "--port" in words[:-1] else "0"
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", int(given)))
        except (OSError, ValueError, OverflowError) as error:  # or another server's health would pass for this one's
            raise InputError(
                f"The port {given} of --engine-args is not free. Name another, or use --server."
            ) from error
        return int(probe.getsockname()[1])


@contextmanager
def start_engine(
    engine: str,
    source: ModelSource,
    device: str,
    settings: EngineSettings,
    log: Path,
    arguments: Sequence[str] = (),
    environment: Mapping[str, str] | None = None,
    port: int | None = None,
) -> Iterator[Server]:
    """Yield a ready engine. `device` is torch's name for it. --engine-args come last, so they win."""
    on_gpu, given, variables = device != "cpu", shlex.split(settings.engine_args), dict(environment or {})
    python, port = require_python(engine, on_gpu), port or choose_port(settings)
    command = [
        str(python),
        "-P",
        "-m",
        *_MODULES[engine],
        str(source.folder),
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    command += ["--trust-remote-code"] * settings.trust_remote_code
    paths = [variables.pop("PYTHONPATH", "")]
    if not on_gpu:
        context = min(getattr(source.config, "max_position_embeddings", _CPU_CONTEXT), _CPU_CONTEXT)
        command += shlex.split(_CPU_ARGUMENTS[engine].format(context=context))
        paths.append(str(_CPU_STAND_INS))
        variables |= _CPU_ENVIRONMENT
    elif index := device.partition(":")[2]:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        variables["CUDA_VISIBLE_DEVICES"] = visible.split(",")[int(index)] if visible else index
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    # In the images, the engine's source is on this path.
    if python == Path(sys.executable) and os.environ.get("PYTHONPATH"):
        variables["PYTHONPATH"] += os.pathsep + os.environ["PYTHONPATH"]
    inherited = {name: value for name, value in os.environ.items() if name not in _WITHHELD}
    variables["PATH"] = f"{python.parent}{os.pathsep}{os.environ.get('PATH', '')}"  # for its compilers

    console.say(f"Starting {engine} on port {port}. Its log is {log}.")
    with tempfile.TemporaryDirectory() as folder:
        # torch's own rendezvous would listen on every interface.
        variables["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = Path(folder, "rendezvous").as_uri()
        whole = [*command, *arguments, *given]
        with supervised(engine, whole, _PRIVATE | inherited | variables, f"http://127.0.0.1:{port}", log) as server:
            server.wait_until_ready(60 * settings.start_minutes)
            yield server
