"""Refusing an engine that does not serve what the settings and the run folder say it does."""

from pathlib import Path

from jobs.live.served import BEFORE, Served
from jobs.live.settings import MODEL, LiveSettings
from jobs.live.snapshots import read_notes
from shared.errors import InputError
from shared.files import sha256
from shared.models import ModelSource, open_model


def check_earlier_run(served: Served, settings: LiveSettings) -> None:
    """What --out holds says nothing by itself: the engine may have been rolled back or restarted since."""
    out = Path(settings.out or "").expanduser()
    if not settings.out or settings.dry_run or not (notes := read_notes(out / BEFORE)):
        return
    serves_it = (served.shared.ledger.version or "").startswith(notes["run"])
    if settings.overwrite and serves_it:
        raise InputError(
            f"The engine serves the run in {out}, and --overwrite would delete the way back. "
            "Use --rollback first, or another --out."
        )
    if not settings.overwrite and not serves_it and (out / MODEL).exists():
        raise InputError(
            f"{out} holds a finished run, whose weights the engine does not serve now. Name another --out."
        )


def check_same_model(name: str, source: ModelSource, settings: LiveSettings) -> None:
    """The weights cannot tell, as earlier runs may have trained them. The files that they came from can."""
    if name in (source.name, str(source.folder), str(source.folder.resolve())):
        return
    theirs = open_model(name, settings.trust_remote_code)
    if [sha256(file) for file in theirs.weight_files()] != [sha256(file) for file in source.weight_files()]:
        raise InputError(
            f"The engine serves {name}, and --model is {source.name}. Leave out --model, or name that one."
        )
