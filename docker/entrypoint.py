#!/usr/bin/env python3
"""The images' entry point. It becomes the job, so signals and exit codes need no forwarding.

Compose cannot tell who called it. It therefore starts this script as root and names a mounted folder in
RUN_AS_OWNER_OF; the job then runs as that folder's owner. Each caller gets a folder in the one cache volume.
"""

import os
import sys
from pathlib import Path

CACHE = "/workspace/cache"


def become_owner(folder: Path) -> None:
    owner = folder.stat()
    # On AMD hosts, a group whose number differs from host to host owns the GPUs.
    devices = [*Path("/dev").glob("kfd"), *Path("/dev/dri").glob("renderD*")]
    os.setgroups(sorted({*os.getgroups(), *(device.stat().st_gid for device in devices)} - {0}))
    os.setgid(owner.st_gid)
    os.setuid(owner.st_uid)


def use_own_cache() -> None:
    own = Path(CACHE, f"user-{os.getuid()}")
    own.mkdir(0o700, exist_ok=True)  # it holds the models that this user's token has fetched
    for name, value in os.environ.items():
        if Path(value).is_relative_to(CACHE):
            os.environ[name] = str(own / Path(value).relative_to(CACHE))


if __name__ == "__main__":
    if mounted := os.environ.get("RUN_AS_OWNER_OF"):
        if os.getuid() == 0:
            become_owner(Path(mounted))
        use_own_cache()
    # -P keeps a shared.py in the working directory from shadowing the package.
    os.execv(sys.executable, [sys.executable, "-P", "-m", "jobs", *sys.argv[1:]])
