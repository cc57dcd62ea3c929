"""A job in a process of its own, with a fault planted at one of its writes. It is forked, which saves the imports."""

import errno
import multiprocessing
import os
import resource
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

from jobs import job_names
from jobs.__main__ import main
from tests.helpers import flags

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [__name__, "peft", "transformers.models.llama.modeling_llama", *(f"jobs.{job}.job" for job in job_names())]
)
_WRITE = "write: "


def _refuse(path):
    raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)  # the tests may run as root


def _exhaust_memory(_):
    torch.nn.modules.module.register_module_forward_pre_hook(lambda *_: torch.empty(2**60))


FAULTS = {
    "SIGTERM": lambda _: signal.raise_signal(signal.SIGTERM),
    "kill -9": lambda _: signal.raise_signal(signal.SIGKILL),
    "pause": lambda _: signal.raise_signal(signal.SIGSTOP),
    # From then on the kernel lets no file grow, whichever library writes it.
    "full disk": lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0)),
    "no permission": _refuse,
    "no memory": _exhaust_memory,
}


def _child(arguments, out, fault, at, pipe):
    def watch(event, details):
        nonlocal at
        writes = event == "os.rename" or (event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR))
        if writes and str(path := details[event == "os.rename"]).startswith(f"{out}/"):
            os.write(1, f"{_WRITE}{(name := str(Path(path).relative_to(out)))}\n".encode())
            if name == at:
                at = None
                FAULTS[fault](path)

    for descriptor in (1, 2):
        os.dup2(pipe.fileno(), descriptor)
    sys.addaudithook(watch)
    sys.exit(main(arguments))


@dataclass
class Attempt:
    code: int
    output: str
    writes: list[str]  # the files that it wrote or renamed to, each where it came first

    def message(self):
        """Its one error."""
        [line] = [line for line in self.output.splitlines() if line.startswith("error: ")]
        return line


def start(job, settings, fault=None, at=None):
    """Returns the process, and a function that waits for its Attempt."""
    reader, writer = _context.Pipe(duplex=False)
    process = _context.Process(target=_child, args=([job, *flags(**settings)], settings["out"], fault, at, writer))
    process.start()
    writer.close()

    def wait():
        with open(reader.fileno(), closefd=False) as pipe:
            lines = pipe.read().splitlines()
        process.join()
        output = "\n".join(line for line in lines if not line.startswith(_WRITE))
        assert "Traceback" not in output, f"{fault} at {at}:\n{output}"
        writes = dict.fromkeys(line.removeprefix(_WRITE) for line in lines if line.startswith(_WRITE))
        return Attempt(process.exitcode, output, list(writes))

    return process, wait


def attempt(job, settings, fault=None, at=None):
    return start(job, settings, fault, at)[1]()
