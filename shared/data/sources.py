"""What `--data` names: files, folders, globs and hub data sets."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from shared.config.settings import JobSettings, Sources
from shared.data.folders import folder_files, glob_files
from shared.data.hub import hub_commit, hub_records, is_hub_name
from shared.data.records import SUFFIXES, read_records
from shared.data.rows import Record
from shared.errors import InputError
from shared.files import file_digests, suffix_of
from shared.logs import logger
from shared.run.identity import RunSpec

SAMPLES = Path(__file__).parent.parent / "samples"
_FILES_TO_NAME = 10


@dataclass(frozen=True)
class Source:
    name: str
    files: tuple[Path, ...] = ()
    commits: dict[str, str] = field(default_factory=dict)  # of each hub data set, by its name
    left_out: tuple[Path, ...] = ()  # of its folders and globs
    prompt_format: str | None = None
    system: str | None = None  # for the rows that have none
    reads_pairs: bool = False
    names: tuple[str, ...] = ()  # those that were joined
    origins: dict[Path | str, int] = field(default_factory=dict)  # of each file and hub data set, its place in `names`

    def prompted(self, settings: JobSettings) -> "Source":
        return replace(
            self, prompt_format=settings.prompt_format, system=settings.system, reads_pairs=settings.reads_pairs
        )

    def digests(self) -> dict[str, str]:
        return file_digests(self.files) | self.commits

    def records(self, columns: dict[str, str]) -> Iterator[Record]:
        if self.left_out or len(self.files) > 1:
            left_out = f" Left out: {_listing(self.left_out)}." if self.left_out else ""
            logger.info(f"Reading {_listing(self.files)}.{left_out}")
        parts: list[Path | str] = [*self.files, *self.commits]
        for part in parts:
            records = read_records(part, columns) if isinstance(part, Path) else hub_records(part, self.commits[part])
            origin = self.origins.get(part)
            yield from (record._replace(origin=origin) for record in records) if origin else records


def _listing(paths: tuple[Path, ...]) -> str:
    """The first few paths, with those in a format of data first."""
    named = sorted(paths, key=lambda path: suffix_of(path) not in SUFFIXES)[:_FILES_TO_NAME]
    return ", ".join(map(str, named)) + (f" and {len(paths) - len(named)} more" if len(paths) > len(named) else "")


def find_source(given: Sources, held_out: bool = False) -> Source:
    """Join the sources of one setting. `held_out` takes a folder's validation or test split."""
    names = [given] if isinstance(given, str) else list(given or ())
    files: dict[Path, Path] = {}
    commits, left_out, origins = {}, [], dict[Path | str, int]()
    for origin, name in enumerate(names):
        path = Path(name).expanduser()
        if path.is_file():
            chosen, others = [path], list[Path]()
        elif path.is_dir():
            chosen, others = folder_files(path, held_out)
        elif path.exists():
            raise InputError(f"{name} is not a regular file. Save the data to a file, so that a run can read it again.")
        else:
            chosen, others = glob_files(path, held_out)
        if not chosen and is_hub_name(name) and suffix_of(path) not in SUFFIXES and not path.parent.is_dir():
            commits[name], origins[name] = hub_commit(name), origin
        elif not chosen:
            only = f" It has only {_listing(tuple(others))}." if others else ""
            raise InputError(
                f"No data at {name}.{only} Name a {', '.join(SUFFIXES)} file, a folder of them, or a hub data set."
            )
        files |= {file.absolute(): file for file in chosen}
        origins = {**dict.fromkeys(chosen, origin), **origins}
        left_out += others
    unread = tuple(path for path in left_out if path.absolute() not in files)
    return Source(", ".join(names), tuple(files.values()), commits, unread, names=tuple(names), origins=origins)


def find_input(spec: RunSpec[Any], setting: str) -> Source:
    """The data that a setting names. The run keeps to the commits at which its hub data sets are first found."""
    source = find_source(spec.pinned(setting), held_out=setting != "data")
    spec.commits |= {key: source.commits[name] for key, name in spec.names(setting).items() if name in source.commits}
    return source.prompted(spec.settings) if setting in ("data", "eval_data") else source


def find_source_or_sample(spec: RunSpec[Any], setting: str, sample: str) -> Source:
    """The data that a setting names, or else the built-in sample as the run first had it."""
    if getattr(spec.settings, setting):
        return find_input(spec, setting)
    path = spec.built_in.file(setting, SAMPLES / sample)
    source = Source(str(path), (path,))
    return source.prompted(spec.settings) if setting == "data" else source


def data_digests(given: Sources, held_out: bool = False) -> dict[str, str]:
    return find_source(given, held_out).digests()
