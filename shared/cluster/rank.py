"""One rank under torchrun: it takes its order from the node's supervisor, trains, and reports how that ended."""

import importlib
import os
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path

from shared import console, signals
from shared.cluster.link import Link, Message
from shared.errors import EXIT_OUTSIDE, Ending, ending_of

_CAUSE_SECONDS = 3


def _train(order: Message) -> None:
    from torch import distributed

    from shared.cluster.collective import PATIENCE
    from shared.device import choose_compute
    from shared.models import reopen_model
    from shared.run import Run

    settings = getattr(importlib.import_module(order["kind"][0]), order["kind"][1])(**order["settings"])
    on_gpu, first = order["device"] == "cuda", os.environ["RANK"] == "0"
    if not first:
        console.silence()
    compute = choose_compute(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu", order["dtype"])
    distributed.init_process_group("nccl" if on_gpu else "gloo", timeout=PATIENCE)
    name, folder, revision = order["model"]
    source = reopen_model(name, Path(folder), revision, settings.trust_remote_code)
    run = Run(order["job"], settings, {}, str(compute), Path(order["folder"]), logs=first)
    importlib.import_module(order["module"]).train_rank(settings, run, source, compute, *order["arguments"])


def _obey(supervisor: Link) -> None:
    """The leader holds the run folder's lock, so no rank may outlive its supervisor."""
    while message := supervisor.receive():
        os.kill(os.getpid(), message["signal"])
    os._exit(1)


def main(port: int) -> None:
    supervisor = Link(socket.create_connection(("127.0.0.1", port)))
    # The outer block catches the signals that come once the outcome is known.
    with signals.deferred():
        try:
            with signals.raising():
                if not (order := supervisor.receive()):
                    return
                threading.Thread(target=_obey, args=(supervisor,), daemon=True).start()
                _train(order)
            supervisor.send(done=True)
        except BaseException as error:
            if not (ending := ending_of(error)):
                time.sleep(_CAUSE_SECONDS)  # it may be only the echo of another rank's death, which then comes first
                ending = Ending(EXIT_OUTSIDE, f"Rank {os.environ['RANK']} failed:\n{traceback.format_exc()}")
            supervisor.send(ending=ending)
        # Leaving now would break the others' connections, and their errors could hide this one.
        threading.Event().wait()


if __name__ == "__main__":
    with suppress(ConnectionError):  # the supervisor has gone already
        main(int(sys.argv[1]))
