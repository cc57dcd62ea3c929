"""live's update against saving a checkpoint and having the engine reload it, in turns, on one running engine.

Usage: python -m benchmarks.live_update [live's flags, such as --engine vllm].
Both take the same optimiser step and the same guard pass on the new weights, and hold requests while those change.
"""

import statistics
import sys
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

from jobs.live.apollo import Apollo
from jobs.live.data import Data
from jobs.live.gradients import SharedModel
from jobs.live.model import model_on, save_served
from jobs.live.patch import make_patch
from jobs.live.served import Served, start
from jobs.live.settings import LiveSettings
from jobs.live.verify import ServerChecks, mean_loss
from shared.config.parsing import parse_settings
from shared.job import Job, start_job

REPEATS = 5


def reload(served: Served, folder: Path) -> None:
    if served.shared.manifest["engine"] == "sglang":
        assert served.engine.client.post(
            "/update_weights_from_disk", {"model_path": str(folder), "flush_cache": False}
        )["success"]
    else:
        served.engine.client.post(
            "/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        )


def main(job: Job[LiveSettings]) -> None:
    settings, source, compute = job.settings, job.source, job.compute
    data = Data(job, engine_context=None)
    assert data.train
    source.check_weights(dry_run=False)
    seconds = defaultdict[str, list[float]](list)
    with start(settings, source, compute, job.scratch / "engine.log") as served:
        model = SharedModel(model_on(served.shared.tensors, source.config, False), compute, False)
        optimizer = Apollo(model.parameters, settings)
        checks = ServerChecks(served.engine, model, data.guard, settings.max_gap, settings.max_regression)
        guard_loss = mean_loss(model, data.guard)
        for turn in range(1 + REPEATS):
            model.backward(data.train.batch(turn, settings.batch_size, settings.seed))
            began = time.perf_counter()
            patch = make_patch(model.parameters, optimizer)
            seconds["step"].append(time.perf_counter() - began)
            began = time.perf_counter()
            checks.before_update(patch, guard_loss)
            seconds["guard"].append(time.perf_counter() - began)
            seconds["write"].append(served.write(patch.apply, f"in-place-{turn}"))
            began = time.perf_counter()
            folder = save_served(model.parameters, source, job.scratch / f"saved-{turn}")
            seconds["save"].append(time.perf_counter() - began)
            seconds["reload"].append(served.write(partial(reload, served, folder), f"reloaded-{turn}"))
    step, guard, write, save, load = (statistics.median(each[1:]) for each in seconds.values())
    print(f"{served.shared.manifest['engine']}, {compute}; medians of {REPEATS} after one warm-up, in seconds")
    rows = {
        "guard pass": (guard, guard),
        "pause": (write, load),
        "new weights to served": (write, save + load),
        "gradient to served": (step + guard + write, step + guard + save + load),
    }
    for name, (in_place, reloaded) in rows.items():
        print(f"{name:<24}in place {in_place:.3f}   save and reload {reloaded:.3f}   ratio {in_place / reloaded:.2f}")


if __name__ == "__main__":
    with start_job("live", parse_settings("live", LiveSettings, sys.argv[1:]), {}) as started:
        main(started)
