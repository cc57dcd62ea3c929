"""An engine and its weights together: starting or attaching, writing under a pause, recovery and rollback."""

import os
import secrets
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from subprocess import PIPE, Popen
from urllib.parse import urlsplit

from jobs.live.engines import VLLM_ARGUMENTS, VLLM_SWITCH, Engine, engine_at
from jobs.live.plugin.strop_export import SWITCH
from jobs.live.settings import MODEL, LiveSettings
from jobs.live.sharing import (
    PLUGIN,
    STATE_FILE,
    EngineState,
    SharedWeights,
    default_folders,
    read_manifest,
    served_version,
    share_folder,
)
from jobs.live.snapshots import WEIGHTS, digest, open_part, overwrite, read_notes
from shared.engines.client import api_key, connect
from shared.engines.server import choose_port, start_engine
from shared.engines.settings import API_KEY_VARIABLE
from shared.errors import InputError, OutsideError, defer_signals
from shared.files import atomic, remove, sha256
from shared.logs import logger
from shared.model.devices import Compute
from shared.model.loading import ModelSource, open_model
from shared.model.weights import sglang_untying
from shared.redaction import public_url
from shared.run.migrations import open_stored_run
from shared.run.outputs import REPLACEMENT
from shared.run.record import ROLLBACK, status_of

_KEY = "api-key"  # in the private folder of an engine that a job has started
# Reads until the trainer has gone. If that left an update open, it becomes `strop live --recover`.
_WATCHDOG = """import json, os, sys
sys.stdin.read()
if os.path.exists(sys.argv[1]) and json.load(open(sys.argv[1]))["ledger"]["unsafe"]:
    os.execv(sys.argv[2], sys.argv[2:])"""


@dataclass(frozen=True)
class Served:
    engine: Engine
    shared: SharedWeights

    def write(self, change: Callable[[], None], version: str | None) -> float:
        """Make the change while requests are held, and return the seconds that they were.

        If this raises, the engine may be paused still. The caller then writes the last good weights.
        """
        start = time.perf_counter()
        self.engine.pause()
        self.shared.write(change)
        self.engine.resume(version or "default")
        return time.perf_counter() - start

    def write_back(self, change: Callable[[], None], version: str | None) -> None:
        """Write weights that are known to be good. If the engine fails to pause, write them anyway and resume it."""
        try:
            self.write(change, version)
        except (OutsideError, InputError):
            self.shared.write(change)
            with suppress(OutsideError, InputError):
                self.engine.resume(version or "default")
            raise

    def restore(self, snapshot: Path, state: EngineState) -> None:
        """Serve a snapshot's weights."""
        saved = open_part(snapshot, WEIGHTS, self.shared.tensors)
        with defer_signals():
            self.shared.state = replace(self.shared.state, unsafe=True, fallback=str(snapshot.absolute()))
            self.write_back(lambda: overwrite(self.shared.tensors, saved), state.version)
            self.shared.state = state

    def recover(self) -> bool:
        """Restore the last checkpoint if a trainer was killed in an update. Returns whether one was."""
        if not self.shared.state.unsafe:
            return False
        snapshot = Path(self.shared.state.fallback or "")
        notes = read_notes(snapshot)
        if not notes:
            raise InputError(
                f"A trainer was killed in an update, and {snapshot}, which held the last good weights, has gone. "
                "The engine's weights may be half written: start it again."
            )
        self.restore(snapshot, notes.state)
        logger.info(f"A trainer was killed in an update. The engine serves again, with the weights of {snapshot}.")
        return True

    def roll_back(self, run: Path) -> None:
        """Serve the weights from before the run in this folder."""
        notes = read_notes(run / ROLLBACK)
        if not notes:
            raise InputError(f"--rollback {run} has no {ROLLBACK}. Name the folder of a live run.")
        state = self.shared.state
        if state.version == notes.state.version:
            if digest(self.shared.tensors) != digest(open_part(run / ROLLBACK, WEIGHTS, self.shared.tensors)):
                raise InputError(f"The engine has loaded other weights than {run} began with. Start it on those.")
            logger.info(f"The engine has nothing of {run} in its weights, so there is nothing to undo.")
        elif state.is_from(notes.run):
            self.restore(run / ROLLBACK, notes.state)
            logger.info(f"The engine serves the weights that it had before {run}.")
        else:
            raise InputError(
                f"The engine's weights are at the version {state.version or 'default'}, which is not from {run}. "
                "Roll back the later runs first, the newest first."
            )


def _check_local(url: str) -> None:
    """Refuse an engine elsewhere. The job would pause it, and write to a local one that has the same port."""
    try:
        family, _, _, _, address = socket.getaddrinfo(urlsplit(url).hostname, 0)[0]
        with socket.socket(family) as probe:
            probe.bind(address)
    except OSError as error:
        raise InputError(
            f"{public_url(url)} is not on this machine. Run live beside the engine, whose memory it maps."
        ) from error


@contextmanager
def attach(settings: LiveSettings, url: str, folder: Path | None = None) -> Iterator[Served]:
    """Map the weights of the engine at `url`, as its only trainer. `folder` is its private one."""
    _check_local(url)
    folder = folder or share_folder(settings.share_dir, urlsplit(url).port or 80)
    has_own_key = not api_key(settings) and (folder / _KEY).exists()
    engine = engine_at(connect(settings, url, folder / _KEY if has_own_key else None))
    expected = engine.share()
    manifest = read_manifest(folder)
    if any(manifest.get(key) != value for key, value in expected.items()):
        raise InputError(
            f"The manifest in {folder} is of another engine than {engine.client.url}. Give each its own --share-dir."
        )
    shared = SharedWeights(folder, manifest)
    needs_watchdog = settings.engine_outlives_job and not (settings.recover or settings.dry_run)
    watchdog = _recovering_if_killed(shared, url, engine.client.key) if needs_watchdog else nullcontext()
    with shared.only_trainer(recovering=settings.recover), watchdog:
        yield Served(engine, shared)


@contextmanager
def start(
    settings: LiveSettings, source: ModelSource, compute: Compute, log: Path, gpu_share: float | None = None
) -> Iterator[Served]:
    """Start an engine with the plugin, and attach to it. It stops with the block, unless --keep-serving is given."""
    name = settings.chosen_engine(compute.device.type == "cuda")
    port = choose_port(settings)
    folder = share_folder(settings.share_dir, port)
    arguments = ["--dtype", "float32" if settings.dtype == "fp32" else "bfloat16"]
    if name == "vllm":
        arguments += [*VLLM_ARGUMENTS, "--middleware", "strop_export.RequireKey"]
    else:
        arguments += sglang_untying(source, settings.trust_remote_code)
    if gpu_share and name == "vllm":
        # With more sequences than its smaller cache has blocks, vLLM refuses to capture a hybrid model's graphs.
        arguments += ["--gpu-memory-utilization", f"{gpu_share:.3f}", "--max-num-seqs", "64"]
    elif gpu_share:
        arguments += ["--mem-fraction-static", f"{gpu_share:.3f}"]
    environment = {"PYTHONPATH": str(PLUGIN), SWITCH: str(folder), VLLM_SWITCH: "1"}
    out = settings.out or log.parent
    key = api_key(settings) or secrets.token_hex(24)
    with ExitStack() as stack:
        if not settings.share_dir and not settings.keep_serving:
            stack.callback(remove, folder)
        server = stack.enter_context(
            start_engine(name, source, str(compute.device), settings, log, arguments, environment, port, key)
        )
        if not api_key(settings):  # clients and later runs need the new key
            folder.mkdir(0o700, parents=True, exist_ok=True)
            with atomic(folder / _KEY) as partial:
                partial.touch(0o600)
                partial.write_text(key)
            if not settings.keep_serving:
                stack.callback(remove, folder / _KEY)
            logger.info(f"Clients find the API key of {server.url} in {folder / _KEY}.")
        served = stack.enter_context(attach(settings, server.url, folder))
        if settings.keep_serving:
            server.child.detach()
            logger.info(f"{name} will go on serving at {server.url}. Stop it with: kill -- -{server.process.pid}")
            logger.info(f"To resume on it, use --server={server.url} --model={source.name} --out={out}")
        yield served


@contextmanager
def _recovering_if_killed(shared: SharedWeights, url: str, key: str) -> Iterator[None]:
    """Run a small process beside this one, which outlives a kill -9 and then recovers the engine."""
    flags = ["--recover", f"--server={url}", f"--share-dir={shared.folder}"]
    recover = [sys.executable, "-P", "-m", "jobs", "live", *flags]
    command = [sys.executable, "-I", "-S", "-c", _WATCHDOG, str(shared.folder / STATE_FILE), *recover]
    env = {name: value for name, value in os.environ.items() if not name.startswith("STROP_")}
    env[API_KEY_VARIABLE] = key
    with (shared.folder / "recovery.log").open("ab") as log:
        watchdog = Popen(command, stdin=PIPE, stdout=log, stderr=log, env=env, start_new_session=True)
    try:
        yield
    finally:
        if not shared.state.unsafe:
            watchdog.kill()
            watchdog.communicate()


def check_served_dtype(settings: LiveSettings, source: ModelSource, engine: str) -> None:
    """Refuse linear attention in fp32 on vLLM, which would start and then die of its first request."""
    linear = "linear_attention" in (getattr(source.config, "layer_types", None) or ())
    if engine == "vllm" and linear and settings.dtype == "fp32" and "--dtype" not in settings.engine_args:
        raise InputError(f"vLLM cannot serve the linear attention of {source.name} in fp32. Leave out --dtype.")


def check_same_model(served_name: str, source: ModelSource, trust_remote_code: bool) -> None:
    """Refuse a --model whose files are not those that the engine loaded. Its memory may have been trained since."""
    if served_name in (source.name, str(source.folder), str(source.folder.resolve())):
        return
    served_files = open_model(served_name, trust_remote_code).weight_files()
    if list(map(sha256, served_files)) != list(map(sha256, source.weight_files())):
        raise InputError(
            f"The engine serves {served_name}, and --model is {source.name}. Leave out --model, or name that one."
        )


def check_earlier_run(served: Served | None, settings: LiveSettings, resumes: Path | None) -> None:
    """Refuse to call the run in --out finished if the engine has lost it, or to overwrite it while it is served."""
    if not settings.out or settings.dry_run:
        return
    out = Path(settings.out).expanduser()
    if not settings.overwrite:
        notes = read_notes(out / ROLLBACK)
        if served and notes and (out / MODEL).exists() and not served.shared.state.is_from(notes.run):
            raise InputError(
                f"{out} holds a finished run, whose weights the engine does not serve now. Name another --out."
            )
    elif not resumes or status_of(resumes):
        for run in (out, out / REPLACEMENT):
            if _is_served(run, served):
                raise InputError(
                    f"An engine serves the run in {run}, or later ones, and --overwrite would delete the way back. "
                    "Use --rollback first, or another --out."
                )


def _is_served(run: Path, attached: Served | None) -> bool:
    """Whether the attached engine, or the one that the run trained, still has the run's updates in its weights."""
    notes = read_notes(run / ROLLBACK)
    stored = open_stored_run(run)
    if not (notes and stored):
        return False
    if attached and attached.shared.state.is_from(notes.run):
        return True
    earlier = stored.record.settings
    if earlier["share_dir"] or earlier["server"]:
        folders = [share_folder(earlier["share_dir"], urlsplit(earlier["server"] or "").port or 80)]
    else:
        folders = list(default_folders().glob("*")) if earlier["keep_serving"] else []  # its port was not recorded
    return any(served_version(folder) not in (None, notes.state.version) for folder in folders)
