"""torchrun as the supervisor starts it: `python -m shared.cluster.torchrun SOCKET ARGUMENTS...`.

It differs from the command in three ways. Its store listens on the given socket, and not on every interface. It ignores
signals, on which it would give the ranks 30 seconds to save. And it ends with its parent.
"""

import logging
import os
import socket
import sys
import threading
from contextlib import suppress

from shared import console, signals


def _launch(descriptor: str, arguments: list[str]) -> None:
    try:
        from torch.distributed import TCPStore, run  # type: ignore[attr-defined]
        from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

        stores = []
        if descriptor:
            # torchrun's store asks for the same port in the same process, and so is served by this one.
            with socket.socket(fileno=os.dup(int(descriptor))) as listener:
                host, port = listener.getsockname()[:2]
            options = {"wait_for_workers": False, "multi_tenant": True, "master_listen_fd": int(descriptor)}
            stores.append(TCPStore(host, port, is_master=True, **options))  # type: ignore[arg-type]
        logging.disable()  # the supervisor names the cause of a failure
        with suppress(ChildFailedError):
            run.run(run.parse_args(arguments))
    except Exception as error:
        console.error(f"torchrun failed: {error!s:.300}")
    os._exit(1)


if __name__ == "__main__":
    with signals.deferred():
        # Outside the main thread, torchrun installs no signal handlers.
        threading.Thread(target=_launch, args=(sys.argv[1], sys.argv[2:]), daemon=True).start()
        while os.read(sys.stdin.fileno(), 1):
            pass
        os._exit(1)
