"""The training loop. Each update is a transaction: it passes its checks on the server, or is undone bit for bit."""

import math
import secrets
import time
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from jobs.live.apollo import Apollo
from jobs.live.data import DATA, TrainingFile
from jobs.live.gradients import Reference, SharedModel, span_for_update
from jobs.live.patch import Patch, make_patch
from jobs.live.served import Served
from jobs.live.settings import OPTIMIZER, LiveSettings
from jobs.live.sharing import LEARNT, EngineState
from jobs.live.snapshots import WEIGHTS, Notes, open_part, overwrite, read_notes, save_snapshot
from jobs.live.verify import ServerChecks, mean_loss, observe
from shared.data.examples import Example
from shared.engines.client import RequestError
from shared.errors import InputError, defer_signals
from shared.files import remove
from shared.logs import logger, track
from shared.run.record import ROLLBACK
from shared.run.report import Check
from shared.run.run import Run


@dataclass
class Progress:
    """What a checkpoint holds beside tensors."""

    run: str  # the prefix of this run's weight versions
    start: dict[str, Any] = field(default_factory=dict)  # the figures from before the first update
    updates: int = 0
    data_steps: int = 0  # the updates made on --data; EngineState counts those on watched files
    observed: dict[str, dict[str, Any]] = field(default_factory=dict)  # the server before and after each file
    worst: dict[str, dict[str, Any]] = field(default_factory=dict)  # each check, from the update where it came closest


class UpdateLoop:
    def __init__(
        self, served: Served, model: SharedModel, checks: ServerChecks, settings: LiveSettings, run: Run
    ) -> None:
        self.served, self.model, self.checks, self.settings, self.run = served, model, checks, settings, run
        self.shared = served.shared
        self.optimizer = Apollo(model.parameters, settings)
        self.references: list[Reference] = []  # for the KL term
        self.progress = Progress(f"strop-{secrets.token_hex(4)}-")
        self._first_snapshot = self._last_snapshot = (run.folder / ROLLBACK).absolute()
        self._saved_at = time.monotonic()

    def resume(self) -> bool:
        """Load the last whole checkpoint into the engine and the optimiser. Returns False if the run has none."""
        numbered = (path for path in self.run.checkpoint.absolute().glob("update-*") if not path.suffix)
        for snapshot in [*sorted(numbered, reverse=True), self._first_snapshot]:
            notes = read_notes(snapshot)
            if not notes:
                continue
            try:
                open_part(snapshot, WEIGHTS, self.shared.tensors)
                self._load_optimizer(snapshot)
            except InputError as error:
                if snapshot == self._first_snapshot:
                    raise InputError(f"{error} Name another --out.") from error
                logger.warning(f"{error} The run goes further back.")
                continue
            first_version = (read_notes(self._first_snapshot) or notes).state.version
            if self.shared.state.version not in (None, first_version) and not self.shared.state.is_from(notes.run):
                raise InputError(
                    "Another run has trained this engine since. Roll that one back, or name another --out."
                )
            state = notes.state
            if snapshot != self._first_snapshot:
                state = replace(state, optimizer=str(snapshot))  # the run folder may have moved
            self.progress = Progress(**notes.progress)
            self._last_snapshot = snapshot
            self.served.restore(snapshot, state)
            logger.info(f"The engine has the weights of update {self.progress.updates} of this run.")
            return True
        if self._first_snapshot.exists():  # beginning again would put trained weights in the place of these
            raise InputError(
                f"{self._first_snapshot} has damaged notes. Start the engine again, and name another --out."
            )
        return False

    def begin(self, model_folder: Path, **figures: Any) -> None:
        """Measure the guard loss, load an earlier run's optimiser if there is one, and save the snapshot to undo to."""
        self.progress.start["guard_loss"] = mean_loss(self.served.engine, self.checks.guard)
        self.progress.start["trainer_guard_loss"] = mean_loss(self.model, self.checks.guard)
        self.progress.start |= figures
        beside_model = model_folder.parent / OPTIMIZER
        notes = read_notes(beside_model)
        if notes and self.shared.state == EngineState():
            self.shared.state = EngineState(files=notes.state.files)  # --model has learnt these
        given = self.settings.optimizer_state
        earlier = Path(given or self.shared.state.optimizer or beside_model).expanduser()
        if given != "none" and (given or earlier.exists()):
            try:
                self._load_optimizer(earlier)
                logger.info(f"The optimiser goes on from its step {self.optimizer.steps}, in {earlier}.")
            except InputError as error:
                if given:
                    raise
                logger.warning(f"{error} The optimiser starts afresh.")
        self.write_snapshot(self._first_snapshot, self.shared.state)

    def has_learnt(self, key: str) -> bool:
        return self.shared.state.files.get(key) == LEARNT

    def train_on(self, file: TrainingFile) -> bool:
        """Make a file's remaining updates. Returns False at the first that fails a check and is not kept."""
        settings, engine = self.settings, self.served.engine
        observed = self.progress.observed.setdefault(file.key, {"name": file.name})
        if "before" not in observed:
            observed["before"] = observe(engine, file.examples, settings.samples, settings.sample_tokens)
        total = settings.total_steps(len(file.examples))
        done = self.progress.data_steps
        if file.key != DATA:
            done = min(self.shared.state.files.get(file.key, 0), total - 1)
        accepted = True
        for step in track(range(done, total), f"Learning {file.name}"):
            with defer_signals() as signals:
                accepted = self._update(file.batch(step, settings.batch_size, settings.seed))
                if not accepted:
                    break
                is_last = step + 1 == total
                if file.key == DATA:
                    self.progress.data_steps = step + 1
                else:
                    files = self.shared.state.files | {file.key: LEARNT if is_last else step + 1}
                    self.shared.state = replace(self.shared.state, files=files)
                if is_last or signals or time.monotonic() - self._saved_at >= 60 * settings.save_minutes:
                    self._save_checkpoint()
        observed["after"] = observe(engine, file.examples, settings.samples, settings.sample_tokens)
        return accepted

    def _update(self, batch: list[Example]) -> bool:
        """Compute, check and serve one update. Returns whether it was accepted."""
        start = self.progress.start
        reference = span_for_update(self.references, self.progress.updates)
        loss, norm = self.model.backward(batch, reference, self.settings.kl_weight)
        finite = math.isfinite(loss + norm)
        detail = "loss and gradients stayed finite" if finite else "a gradient was not finite, and nothing was written"
        if not self._record([Check.that("finite", finite, detail)]):
            return False
        began = time.perf_counter()
        patch = make_patch(self.model.parameters, self.optimizer)
        trainer_guard_loss = start.get("trainer_guard_loss", start["guard_loss"])  # older runs have only the server's
        if not self._record([self.checks.before_update(patch, trainer_guard_loss)]):
            return False
        timing, checks = self._transact(patch, batch[0], began)
        if not self._record(checks):
            return False
        self.progress.updates += 1
        values = {check.name: check.value for check in checks}
        guard_loss = start["guard_loss"] + values["guard"]
        figures = {"loss": loss, "gradient_norm": norm, "guard_loss": guard_loss, "logprob_gap": values["scoring"]}
        self.run.log("update", self.progress.updates, **figures, **timing)
        paused = 1000 * timing["pause_seconds"]
        logger.info(f"Update {self.progress.updates}: loss {loss:.3f}, guard {guard_loss:.3f}, paused {paused:.0f} ms")
        return True

    def _transact(self, patch: Patch, trained_on: Example, began: float) -> tuple[dict[str, float], list[Check]]:
        """Serve the patch and check the server. If a check fails or anything is raised, undo the patch."""
        previous = self.shared.state
        version = f"{self.progress.run}{self.progress.updates + 1}"
        accepted = False
        self.shared.state = replace(previous, unsafe=True, fallback=str(self._last_snapshot))
        try:
            timing = {"pause_seconds": self.served.write(patch.apply, version)}
            timing["gradient_to_served_seconds"] = time.perf_counter() - began
            try:
                checks = self.checks.after_update(trained_on, self.progress.start["guard_loss"])
            except RequestError as error:
                if error.status is None:
                    raise
                checks = [Check("scoring", "failed", str(error))]  # vLLM answers with an error when it has a NaN
            accepted = all(check.status != "failed" for check in checks)
        finally:
            if not accepted:
                self.served.write_back(patch.undo, previous.version)
            self.shared.state = replace(previous, version=version) if accepted else previous
        return timing, checks

    def _record(self, checks: list[Check]) -> bool:
        """Keep the worst result of each check so far. Returns whether none of these failed."""
        for check in checks:
            worst = self.progress.worst.get(check.name)
            if not worst or check.status == "failed" or (check.value or 0) > (worst["value"] or 0):
                self.progress.worst[check.name] = asdict(check)
        return all(check.status != "failed" for check in checks)

    def _load_optimizer(self, snapshot: Path) -> None:
        overwrite(self.optimizer.state, open_part(snapshot, OPTIMIZER, self.optimizer.state))

    def write_snapshot(self, folder: Path, state: EngineState, weights: bool = True) -> Path:
        parts = {OPTIMIZER: self.optimizer.state} | ({WEIGHTS: self.shared.tensors} if weights else {})
        return save_snapshot(folder, parts, Notes(self.progress.run, state, asdict(self.progress)))

    def _save_checkpoint(self) -> None:
        folder = self.run.checkpoint.absolute() / f"update-{self.progress.updates:09}"
        state = replace(self.shared.state, optimizer=str(folder))
        self._last_snapshot = self.write_snapshot(folder, state)
        self._saved_at = time.monotonic()
        self.shared.state = state
        self.discard_checkpoints(but=folder)

    def discard_checkpoints(self, but: Path | None = None) -> None:
        for path in self.run.checkpoint.absolute().glob("update-*"):
            if path != but:
                remove(path)
