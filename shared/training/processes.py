"""Running a function once on each GPU, so that the processes end together however one of them ends."""

import multiprocessing
import os
import tempfile
import threading
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from shared import signals
from shared.device import Compute
from shared.errors import InputError, OutsideError


def check_gpus(count: int, device: str, compute: Compute) -> None:
    available = torch.cuda.device_count() if compute.device.type == "cuda" else 0
    if count > max(1, available) and device != "cpu":
        raise InputError(
            f"--gpus is {count}, and torch sees {available}. Ask for fewer, or add --device cpu to try CPU processes."
        )


def on_each_rank(work: Callable[[Compute], None], count: int, compute: Compute) -> None:
    """Signals are passed on to the ranks, and the first failure is raised here, with its own exit code."""
    if count == 1:
        work(compute)
        return
    context, threads = multiprocessing.get_context("spawn"), max(1, torch.get_num_threads() // count)
    ranks: dict[Any, multiprocessing.process.BaseProcess] = {}
    with tempfile.TemporaryDirectory() as folder, signals.deferred() as received:
        try:
            for rank in range(count):
                reader, writer = context.Pipe(duplex=False)
                arguments = (work, rank, count, compute, threads, Path(folder, "rendezvous"), writer)
                ranks[reader] = context.Process(target=_rank_main, args=arguments)
                ranks[reader].start()
                writer.close()
            running, passed_on = dict(ranks), False
            while running:
                if received and not passed_on:
                    passed_on = True
                    for process in running.values():
                        process.terminate()
                for ended in wait(list(running), timeout=0.2):
                    if (failure := _failure(ended, running.pop(ended))) is None:
                        continue
                    if not received:
                        raise failure
                    running.clear()  # either all ranks have saved by now, or they never began a step
                    break
        finally:
            for process in ranks.values():
                process.kill()
                process.join()


def _failure(reader: Any, process: multiprocessing.process.BaseProcess) -> BaseException | None:
    try:
        failure: BaseException | None = reader.recv()
    except EOFError:
        process.join()
        return OutsideError(
            f"A training process died with the code {process.exitcode}; -9 usually means that it ran out of memory. "
            "The same command resumes."
        )
    return failure


def _rank_main(
    work: Callable[[Compute], None],
    rank: int,
    count: int,
    compute: Compute,
    threads: int,
    rendezvous: Path,
    writer: Connection,
) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    places = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    os.environ.update({name: str(value) for name, value in places.items()}, OMP_NUM_THREADS=str(threads))
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo")
    torch.set_num_threads(threads)
    try:
        with signals.raising():
            if on_gpu := compute.device.type == "cuda":
                compute = replace(compute, device=torch.device("cuda", rank))
                torch.cuda.set_device(rank)
            backend = "nccl" if on_gpu else "gloo"
            distributed.init_process_group(backend, rendezvous.as_uri(), rank=rank, world_size=count)
            work(compute)
            distributed.destroy_process_group()
    except BaseException as failure:
        writer.send(failure)
        # Leaving now would break the others' connections, and their errors could hide this one.
        threading.Event().wait()
    writer.send(None)


def _exit_with_parent() -> None:
    """The parent holds the run folder's lock, so no rank may outlive it."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
