"""The nodes of one run: the leader gathers the others, they train when it says so, and all end as it does."""

import errno
import ipaddress
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from select import select

from shared import console
from shared.cluster.link import Link, Message, listen
from shared.cluster.settings import ClusterSettings
from shared.cluster.supervisor import run_ranks, telling
from shared.errors import Ending, InputError, OutsideError, error_of
from shared.files import sha256
from shared.settings import flag

_HELLO_SECONDS = 10
_FOLDER_SECONDS = 90  # a network file system may remember for a minute that a file was not there


class Followers:
    """The other nodes, as the leader sees them. One that is replaced while it is idle costs the run nothing."""

    def __init__(self, settings: ClusterSettings) -> None:
        self._settings, self.links, self._listener = settings, dict[int, Link](), _listen(*settings.leader_address())

    def gather(self) -> list[Link]:
        for rank, link in list(self.links.items()):
            if select([link], [], [], 0)[0]:  # an idle node sends nothing but its end
                self.links.pop(rank).close()
        deadline, missing = time.monotonic() + 60 * self._settings.wait_minutes, self._missing()
        if missing:
            console.say(f"Waiting at {self._settings.leader} for node {missing}")
        while missing := self._missing():
            if not select([self._listener], [], [], max(0, deadline - time.monotonic()))[0]:
                raise OutsideError(
                    f"Node {missing} did not reach {self._settings.leader} within --wait-minutes. "
                    "Start the same command there, with its --node-rank."
                )
            self._admit(Link(self._listener.accept()[0]))
        return list(self.links.values())

    def _missing(self) -> str:
        return ", ".join(str(rank) for rank in range(1, self._settings.nodes) if rank not in self.links)

    def _admit(self, link: Link) -> None:
        hello = link.receive(_HELLO_SECONDS)
        rank, theirs = hello.get("node_rank"), hello.get("settings")
        if type(rank) is not int or not isinstance(theirs, dict) or select([link], [], [], 0)[0]:
            return link.close()  # not a node, or one that has gone since it called
        if earlier := self.links.get(rank):
            earlier.send(ending=Ending(InputError.exit_code, f"Two nodes have --node-rank {rank}. Give each its own."))
        self.links[rank] = link
        link.send(welcome=True)
        for name, ours in self._settings.recorded().items():
            if name != "device" and theirs.get(name) != ours:
                raise InputError(
                    f"{flag(name)} is {theirs.get(name)} on node {rank}, and {ours} on node 0. "
                    "Run the same command on every node."
                )

    def close(self) -> None:
        for link in self.links.values():
            link.close()
        self._listener.close()


followers: ContextVar[Followers | None] = ContextVar("followers", default=None)


def _listen(host: str, port: int) -> socket.socket:
    try:
        address = "127.0.0.1" if host == "localhost" else str(ipaddress.ip_address(host))
    except ValueError:
        # A machine's own name often resolves to loopback there, and a new pod's to its predecessor.
        address = ""
    try:
        if not address and socket.has_dualstack_ipv6():
            return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
        return listen(address, port)
    except OSError as error:
        if error.errno == errno.EADDRNOTAVAIL:
            raise InputError(f"--leader {host} is not this machine. Give this one a --node-rank above 0.") from error
        raise OutsideError(f"Cannot listen on the port {port} of --leader: {error.strerror}. Name another.") from error


def run_on_node(settings: ClusterSettings, module: str, run: Callable[[], int]) -> int:
    """`run` is the whole job, of which the other nodes know only `module.train_rank`."""
    if not settings.leader:
        raise InputError("--nodes needs the address of node 0. Give --leader HOST:PORT on every node.")
    if settings.node_rank:
        return _follow(settings, module)
    token = followers.set(others := Followers(settings))
    try:
        with telling(others.links.values()):
            others.gather()
            if (code := run()) == 0:
                with suppress(OutsideError):
                    others.gather()  # or a node that was replaced meanwhile would wait in vain, and fail
        verdict = f"The run {'failed a check' if code else 'passed'}. Node 0 has written the report."
        for link in others.links.values():
            link.send(ending=Ending(code, verdict))
        return code
    finally:
        followers.reset(token)
        others.close()


def _follow(settings: ClusterSettings, module: str) -> int:
    leader = _join(settings)
    with leader.socket:
        console.say(f"Node {settings.node_rank} has joined {settings.leader}, whose log shows the progress.")
        while "order" in (message := leader.receive()):
            with telling([leader]):
                _check_same_files(message["order"], settings)
            console.say(f"Training with {settings.gpus} of the {settings.ranks} ranks")
            run_ranks(settings, module, message["order"], [leader], message["port"])
    if "ending" not in message:
        raise OutsideError("Node 0 has gone. The same command on every node resumes.")
    raise error_of(Ending(*message["ending"]))


def _join(settings: ClusterSettings) -> Link:
    deadline = time.monotonic() + 60 * settings.wait_minutes
    console.say(f"Waiting for node 0 at {settings.leader}")
    while time.monotonic() < deadline:
        with suppress(OSError):  # its pod may have neither started nor a name yet
            link = Link(socket.create_connection(settings.leader_address(), _HELLO_SECONDS))
            link.send(node_rank=settings.node_rank, settings=settings.recorded())
            if "welcome" in link.receive():
                return link
            link.close()
        time.sleep(0.5)
    raise OutsideError(f"Node 0 did not answer at {settings.leader} within --wait-minutes. Check that it is running.")


def _check_same_files(order: Message, settings: ClusterSettings) -> None:
    deadline = time.monotonic() + min(_FOLDER_SECONDS, 60 * settings.wait_minutes)
    while not Path(order["marker"]).exists():
        if time.monotonic() > deadline:
            raise InputError(
                f"Node {settings.node_rank} does not see {order['folder']}. "
                "Put --out on storage that every node has mounted at that path."
            )
        time.sleep(0.5)
    for name, digest in order["files"].items():
        if not Path(name).is_file() or sha256(Path(name)) != digest:
            raise InputError(f"{name} is missing on node {settings.node_rank}, or is not node 0's. Copy it there.")
