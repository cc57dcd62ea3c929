"""`--smoke` where no engine is installed: one update, and its rollback, on the weights of a plain second process."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from jobs.live.apollo import Apollo
from jobs.live.data import TrainingFile
from jobs.live.gradients import SharedModel
from jobs.live.model import model_on, save_served
from jobs.live.patch import make_patch
from jobs.live.plugin.strop_export import export
from jobs.live.settings import LiveSettings
from jobs.live.sharing import SharedWeights, read_manifest
from jobs.live.snapshots import digest
from jobs.live.verify import SERVER_CHECKS, check_saved
from shared.errors import OutsideError
from shared.job import Job
from shared.model.loading import load_model
from shared.run.report import Check, Report


def run_without_engine(job: Job[LiveSettings], file: TrainingFile, model_folder: Path) -> Report:
    settings, source = job.settings, job.source
    with second_process(source.folder, job.compute.device, job.scratch / "share") as (shared, served_digest):
        model = SharedModel(model_on(shared.tensors, source.config, False), job.compute, settings.train_context)
        optimizer = Apollo(model.parameters, settings)
        batch = file.batch(0, settings.batch_size, settings.seed)
        before = served_digest()
        loss_before, _ = model.backward(batch)
        patch = make_patch(model.parameters, optimizer)
        shared.write(patch.apply)
        loss_after, _ = model.backward(batch)
        checks = [
            Check.that("shared", served_digest() != before, "the second process sees the step in its own weights"),
            Check.at_most("learnt", loss_after, loss_before, "the trainer's loss after the step"),
            check_saved(model.parameters, save_served(model.parameters, source, model_folder), False),
        ]
        shared.write(patch.undo)
        checks.append(Check.that("rollback", served_digest() == before, "its weights are back, bit for bit"))
    checks += [Check(name, "skipped", "no engine is installed") for name in SERVER_CHECKS]
    return Report({"updates": 1, "optimizer_bytes": optimizer.nbytes}, checks)


@contextmanager
def second_process(model: Path, device: torch.device, share: Path) -> Iterator[tuple[SharedWeights, Callable[[], str]]]:
    """Load a model in another process. Yields its weights, and a function that asks it for their digest."""
    command = [sys.executable, "-P", "-m", __name__, str(model), str(device), str(share)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def served_digest() -> str:
            assert process.stdin and process.stdout
            print(file=process.stdin, flush=True)
            answer = process.stdout.readline()
            if not answer:
                raise OutsideError("The second process has died; its error is above.")
            return answer

        served_digest()  # waits for the export
        yield SharedWeights(share, read_manifest(share)), served_digest


if __name__ == "__main__":
    module = load_model(Path(sys.argv[1]), False, dtype=torch.bfloat16).to(sys.argv[2])
    export(module, "none", sys.argv[1], Path(sys.argv[3]))
    for _ in sys.stdin:
        print(digest(dict(module.named_parameters())), flush=True)
