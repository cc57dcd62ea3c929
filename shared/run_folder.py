"""Deciding what to do with `--out`: start, resume, repeat a finished run's verdict, or refuse."""

import fcntl
import json
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from shared import console
from shared.errors import EXIT_CHECK, InputError, JobError, OutsideError
from shared.files import remove, sha256, write_json, write_text
from shared.settings import JobSettings, flag

RUN_FORMAT = 1
_IDENTITY, _LOCK = "run.json", ".lock"
_CONTENTS = ("report.json", "report.html", "metrics.jsonl", "settings.yaml", "checkpoint")
_IGNORED = (_LOCK, f"{_IDENTITY}.partial", "lost+found")


class AlreadyFinishedError(JobError):
    """Not a fault: `--out` holds this very run, finished. The job ends as that run did."""

    def __init__(self, folder: Path, status: str) -> None:
        super().__init__(f"{folder} holds this run already, and it {status}. See {folder / 'report.html'}.")
        self.exit_code = 0 if status == "passed" else EXIT_CHECK


@contextmanager
def claim(job: str, settings: JobSettings, inputs: dict[str, str], outputs: Collection[str]) -> Iterator[Path]:
    """Yield the run's folder, locked and ready to be written."""
    identity = {
        "format": RUN_FORMAT,
        "job": job,
        "dry_run": settings.dry_run,
        "settings": settings.recorded(),
        "inputs": inputs,
        "outputs": list(outputs),
    }
    folder = Path(settings.out).expanduser() if settings.out else _default_folder(identity, settings)
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if not (folder / _IDENTITY).exists() and any(path.name not in _IGNORED for path in folder.iterdir()):
                raise InputError(f"--out {folder} holds files that are not a Strop run. Name a new or empty folder.")
            lock = stack.enter_context((folder / _LOCK).open("w"))
        except (PermissionError, FileExistsError, NotADirectoryError) as error:
            raise InputError(f"Cannot use {folder}: {error.strerror}. Give --out a folder you can write to.") from error
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise OutsideError(f"Another process is running in {folder}. Wait for it, or change --out.") from error
        _settle(folder, identity, settings)
        write_json(folder / _IDENTITY, identity)
        write_text(folder / "settings.yaml", yaml.safe_dump(identity["settings"], sort_keys=False, allow_unicode=True))
        # A run that reads from `latest` moves it only at its end, so that the same command can resume.
        latest = (folder.parent / "latest").resolve()
        if not settings.out and not any(Path(name).resolve().is_relative_to(latest) for name in inputs):
            _link_latest(folder)
        yield folder
        if not settings.out:
            _link_latest(folder)


def _settle(folder: Path, identity: dict[str, Any], settings: JobSettings) -> None:
    if not (folder / _IDENTITY).exists():
        return
    held = _read(folder / _IDENTITY)
    if held.get("format") != RUN_FORMAT:
        raise InputError(f"{folder / _IDENTITY} is not from this version of Strop. Upgrade, or name another --out.")
    if settings.dry_run and not held["dry_run"]:
        raise InputError(f"--out {folder} holds a run, which --dry-run leaves alone. Name another folder, or none.")
    report = _read(folder / "report.json")
    closed = report.get("status") == "passed" and not settings.REOPENS
    free = JobSettings.FREE_TO_CHANGE if closed else settings.free_to_change(folder)
    differences = _differences(held, identity, settings, free)
    # A replaced pod still has --overwrite among its arguments, and must not lose its own checkpoints to it.
    if held["dry_run"] or (settings.overwrite and (report or differences)):
        _clear(folder, held, identity["inputs"])
        return
    if differences:
        raise InputError(
            f"--out {folder} holds another run: {'; '.join(differences)}. Name another folder, or add --overwrite."
        )
    # A failed run gets another try when a setting that may mend it has changed.
    if not report or _differences(held, identity, settings, JobSettings.FREE_TO_CHANGE):
        remove(folder / "report.json")
        console.say(f"Resuming {folder}")
        return
    for name, digest in report["outputs"].items():
        if not (folder / name).exists() or sha256(folder / name) != digest:
            raise InputError(f"{folder / name} is gone or changed since its run. Add --overwrite to make it again.")
    raise AlreadyFinishedError(folder, report["status"])


def _clear(folder: Path, held: dict[str, Any], inputs: Collection[str]) -> None:
    """Remove what the run made, and nothing that its owner put beside it."""
    doomed = [folder.resolve() / Path(name).name for name in (*_CONTENTS, *held["outputs"])]
    for name in inputs:
        if any(Path(name).resolve().is_relative_to(path) for path in doomed):
            raise InputError(f"--overwrite would delete {name}, which this run reads. Name another --out.")
    for path in doomed:
        remove(path)


def _differences(
    held: dict[str, Any], identity: dict[str, Any], settings: JobSettings, free: Collection[str]
) -> list[str]:
    if held["job"] != identity["job"]:
        return [f"it is a {held['job']} run"]
    # A setting that is newer than the run had its default there.
    before = {name: field.default for name, field in type(settings).model_fields.items()} | held["settings"]
    changed = [
        f"{flag(name)} was {before[name]} and is now {value}"
        for name, value in identity["settings"].items()
        if name not in free and before[name] != value
    ]
    old, new = held["inputs"], identity["inputs"]
    return changed or [f"{name} has changed" for name in old | new if old.get(name) != new.get(name)]


def _default_folder(identity: dict[str, Any], settings: JobSettings) -> Path:
    parent = Path("runs", identity["job"])
    for folder in sorted(parent.glob("[0-9]*"), reverse=True):
        held = _read(folder / _IDENTITY)
        unfinished = held.get("format") == RUN_FORMAT and not (folder / "report.json").exists()
        if unfinished and not _differences(held, identity, settings, settings.FREE_TO_CHANGE):
            return folder
    stamp = time.strftime("%Y%m%d-%H%M%S")
    names = (stamp if attempt == 1 else f"{stamp}-{attempt}" for attempt in range(1, 1000))
    return next(parent / name for name in names if not (parent / name).exists())


def _link_latest(folder: Path) -> None:
    link = folder.with_name("latest")
    with suppress(OSError):  # some volumes have no symbolic links
        if link.is_symlink():
            link.unlink()
        link.symlink_to(folder.name)


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
        return {}
