"""Finding the earlier attempt of the run that a command asks for, and taking over what that attempt had."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

from shared.config.settings import JobSettings, flag
from shared.errors import InputError
from shared.files import file_digests
from shared.run.built_in import BuiltIn
from shared.run.migrations import open_stored_run
from shared.run.outputs import REPLACEMENT
from shared.run.record import Digests, RunRecord, SplitRule, StoredRun, content_ids, status_of
from shared.run.revisions import at_commit, commit_of

Settings = TypeVar("Settings", bound=JobSettings)
# For each setting that names an input: from its value to its digests. One without any is compared by its value.
Inputs = Mapping[str, Callable[[str], Digests]]


def path_digests(name: str) -> Digests:
    path = Path(name).expanduser().resolve()
    return file_digests([path]) if path.exists() else {}


@dataclass
class RunSpec(Generic[Settings]):
    """The run that a command asks for."""

    job: str
    settings: Settings
    defaults: list[str]  # the settings that the command leaves out
    inputs: Inputs
    resumes: Path | None = None  # the folder of its earlier attempt
    built_in: BuiltIn = field(default_factory=BuiltIn)
    split_rules: Mapping[str, SplitRule] = field(default_factory=dict)  # of the earlier attempt, by part
    split: dict[str, list[str]] = field(default_factory=dict)  # the digests of the questions taken, by part
    commits: dict[str, str] = field(default_factory=dict)  # the hub commits that the run keeps to, by setting
    _digests: dict[tuple[str, str], Digests] = field(default_factory=dict)  # large weights take minutes to read

    def names(self, setting: str) -> dict[str, str]:
        """The one or several names that an input has, each by its key in `commits`."""
        value = getattr(self.settings, setting)
        if isinstance(value, tuple):
            return {f"{setting} {name}": name for name in value}
        return {setting: value} if value else {}

    def _pinned_names(self, setting: str) -> dict[str, str]:
        """Each name to open, with the name that the user gave."""
        pinned = {}
        for key, name in self.names(setting).items():
            on_hub = key in self.commits and not Path(name).expanduser().exists()
            pinned[at_commit(name, self.commits[key]) if on_hub else name] = name
        return pinned

    def pinned(self, setting: str) -> Any:
        """The name or names to open for an input. A hub name gets the commit at which the run began."""
        names = tuple(self._pinned_names(setting))
        return names if len(names) > 1 else next(iter(names), None)

    def digests(self, setting: str) -> Digests:
        name, given = self.pinned(setting), self._pinned_names(setting)
        if not name:
            return {}
        if (setting, name) not in self._digests:
            self._digests[setting, name] = self.inputs[setting](name)
        return {given.get(path, path): digest for path, digest in self._digests[setting, name].items()}

    def digests_by_setting(self) -> dict[str, Digests]:
        return {setting: self.digests(setting) for setting in self.inputs if self.digests(setting)}

    def digests_by_path(self) -> Digests:
        files = {path: digest for each in self.digests_by_setting().values() for path, digest in each.items()}
        return files | self.built_in.digests

    def record(self, outputs: Collection[str]) -> RunRecord:
        inputs = self.digests_by_setting()
        commits = {
            key: commit_of(name, digests)
            for setting, digests in inputs.items()
            for key, name in self.names(setting).items()
        }
        return RunRecord(
            job=self.job,
            dry_run=self.settings.dry_run,
            settings=self.settings.recorded(),
            defaults=self.defaults,
            built_in=self.built_in.values,
            inputs={setting: content_ids(each) for setting, each in inputs.items()},
            split=self.split,
            outputs=list(outputs),
            written={},
            commits={setting: commit for setting, commit in commits.items() if commit},
        )

    def is_closed(self, folder: Path) -> bool:
        return status_of(folder) == "passed" and not self.settings.REOPENS

    def free_to_change(self, folder: Path) -> Collection[str]:
        return self.settings.PLACES if self.is_closed(folder) else self.settings.free_to_change(folder)

    def differences(self, stored: StoredRun, free: Collection[str]) -> list[str]:
        """What makes the stored run another one than this, in words."""
        if stored.record.job != self.job:
            return [f"it is a {stored.record.job} run"]
        # A setting that is newer than the run had its default there.
        before = {name: each.default for name, each in type(self.settings).model_fields.items()}
        before |= stored.record.settings
        now = self.settings.recorded()
        moved = [name for name in self.settings.MOVABLE if self.settings.out and before[name] and now[name]]
        other_values = {
            name: f"{flag(name)} was {before[name]} and is now {value}"
            for name, value in now.items()
            if name not in (*free, *moved) and before[name] != value
        }
        # The settings come first, because they need no file to be read.
        changed = [text for name, text in other_values.items() if name not in self.inputs]
        if changed:
            return changed
        inputs = self.digests_by_setting()
        by_content = inputs.keys() & stored.record.inputs.keys()
        names = (stored.changed_inputs(inputs) - set(free)) | (other_values.keys() - by_content)
        return [other_values.get(name) or self._change_of(name, stored) for name in sorted(names)]

    def _change_of(self, setting: str, stored: StoredRun) -> str:
        digests, known = self.digests_by_setting().get(setting, {}), stored.record.inputs.get(setting, ())
        files = [path for path, each in zip(digests, content_ids(digests), strict=True) if each not in known]
        return f"{', '.join(files) or flag(setting)} has changed"


def find_run(job: str, settings: Settings, inputs: Inputs) -> RunSpec[Settings]:
    """Find the run's earlier attempt, if any, and take over its defaults, samples and held-out rows."""
    defaults = [name for name in settings.recorded() if name not in settings.model_fields_set]
    new = RunSpec(job, settings, defaults, inputs)
    if settings.overwrite and settings.keep_passed:
        kept = _with_earlier_attempt(replace(new, settings=settings.model_copy(update={"overwrite": False})))
        if kept.resumes and status_of(kept.resumes) == "passed":
            return kept
    return _with_earlier_attempt(new)


def _with_earlier_attempt(new: RunSpec[Settings]) -> RunSpec[Settings]:
    settings = new.settings
    for stored in _candidates(new.job, settings):
        earlier: dict[str, Any] = {
            name: stored.record.settings[name] for name in stored.record.defaults if name in new.defaults
        }
        spec = replace(new, settings=settings.model_copy(update=earlier))
        spec.commits = {
            name: commit
            for name, commit in stored.record.commits.items()
            if name not in stored.record.settings or stored.record.settings[name] == getattr(spec.settings, name, None)
        }
        free = spec.free_to_change(stored.folder) if settings.out else settings.FREE_TO_CHANGE
        if not spec.differences(stored, free):
            built_in = BuiltIn(stored.built_in_files(), dict(stored.record.built_in))
            return replace(spec, resumes=stored.folder, built_in=built_in, split_rules=stored.split_rules())
        if settings.out and not settings.overwrite and stored.record.job == new.job:
            return spec  # it will be refused, for its true differences alone
    return new


def _candidates(job: str, settings: JobSettings) -> Iterator[StoredRun]:
    """The run in --out, or else the one that is to replace it; without --out, the unfinished ones, the newest first."""
    if settings.dry_run:
        return
    if not settings.out:
        folders = [each for each in sorted(Path("runs", job).glob("[0-9]*"), reverse=True) if not status_of(each)]
    else:
        out = Path(settings.out).expanduser()
        folders = [] if settings.overwrite and status_of(out) else [out]
        folders += [out / REPLACEMENT] if settings.overwrite else []
    for folder in folders:
        stored = None
        with suppress(InputError):  # claiming the folder says what is wrong with it
            stored = open_stored_run(folder)
        if stored and not stored.record.dry_run:
            yield stored
