"""The settings of a job that can train on several GPUs and nodes."""

import os
import re
from typing import Any, Self
from urllib.parse import urlsplit

from pydantic import Field, model_validator

from shared.settings import JobSettings

DEFAULT_PORT = 29500
# What torchrun is told and tells its processes. accelerate and the engines would take these as meant for them.
TORCHRUN_VARIABLE = re.compile(r"(PET|TORCHELASTIC)_\w+|MASTER_(ADDR|PORT)|((LOCAL|GROUP|ROLE)_)?(RANK|WORLD_SIZE)")


class ClusterSettings(JobSettings):
    gpus: int = Field(1, ge=1, le=64)
    """GPUs of each node to train on. With --device cpu, processes."""
    nodes: int = Field(1, ge=1, le=1024)
    """Machines to train on. Each runs the same command with its own --node-rank, and all share the run folder."""
    node_rank: int = Field(0, ge=0)
    """This machine among them. Node 0 leads: it does all but the training by itself."""
    leader: str | None = Field(None, min_length=1)
    """HOST or HOST:PORT of node 0, which listens there."""
    wait_minutes: float = Field(30, gt=0)
    """How long the nodes wait for each other to start."""

    @model_validator(mode="after")
    def _placed(self) -> Self:
        if self.ranks > 1 and ":" in self.device:
            raise ValueError("--device picks one GPU and --gpus several. Choose them with CUDA_VISIBLE_DEVICES.")
        if self.node_rank >= self.nodes:
            raise ValueError(f"--node-rank is {self.node_rank}, and --nodes {self.nodes}. Nodes count from 0.")
        self.leader_address()
        return self

    @property
    def ranks(self) -> int:
        return self.gpus * self.nodes

    def leader_address(self) -> tuple[str, int]:
        try:
            url = urlsplit(f"//{self.leader or 'localhost'}")
            if url.hostname and url.port != 0 and not (url.path or url.query or url.username):
                return url.hostname, url.port or DEFAULT_PORT
        except ValueError:
            pass
        raise ValueError("--leader is not a HOST or HOST:PORT, such as 10.0.0.1:29500.")

    def recorded(self) -> dict[str, Any]:
        """Where the nodes meet is no part of the run."""
        meeting = ("node_rank", "leader", "wait_minutes")
        return {name: value for name, value in super().recorded().items() if name not in meeting}


def flags_from_torchrun() -> list[str] | None:
    """Under the user's own torchrun, each node's first process stands for that node. None in the others."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return []
    given = {name: os.environ.pop(name) for name in list(os.environ) if TORCHRUN_VARIABLE.fullmatch(name)}
    if given["LOCAL_RANK"] != "0":
        return None
    host = f"[{given['MASTER_ADDR']}]" if ":" in given["MASTER_ADDR"] else given["MASTER_ADDR"]
    return [
        f"--gpus={given['LOCAL_WORLD_SIZE']}",
        f"--nodes={given['GROUP_WORLD_SIZE']}",
        f"--node-rank={given['GROUP_RANK']}",
        f"--leader={host}:{int(given['MASTER_PORT']) + 1}",  # torchrun holds the port itself
    ]
