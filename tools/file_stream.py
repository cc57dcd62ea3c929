"""Files as one checked stream. `make upload` and `make fetch` run this source in a pod, so it imports no package.

A stream is a line of JSON with the source's path and each file's size, and then each file's bytes and their SHA-256.
A single file has the name "".
"""

import filecmp
import glob
import hashlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import IO

EXIT_REFUSED, EXIT_UNWRITABLE = 12, 13  # apart from kubectl's own
_CHUNK = 2**20
Progress = Callable[[Iterator[bytes], int], Iterator[bytes]]  # passes on the chunks of this many MiB


class RefusedError(Exception):
    """What is asked for cannot be copied, and nothing has changed."""


def _chunks(file: IO[bytes], size: int) -> Iterator[bytes]:
    while size:
        chunk = file.read(min(size, _CHUNK))
        if not chunk:
            raise EOFError("The copy broke off, or a file has changed during it")
        size -= len(chunk)
        yield chunk


def stream(source: Path, left_out: Collection[str] = ()) -> tuple[Iterator[bytes], int]:
    """The stream of a file or folder, and its number of chunks. Links are followed."""
    if not source.exists():
        beside = ", ".join(sorted(path.name for path in source.parent.glob("[!.]*"))[-10:])
        raise RefusedError(f"There is no {source}. {source.parent} holds: {beside or 'nothing'}")
    sizes = {"": source.stat().st_size} if source.is_file() else {}
    for folder, folders, files in os.walk(source, followlinks=True):
        folders[:] = [name for name in folders if name not in left_out]
        paths = (Path(folder, name) for name in files if name not in left_out)
        sizes |= {str(path.relative_to(source)): path.stat().st_size for path in paths if path.is_file()}
    if not sizes:
        raise RefusedError(f"{source} holds no file")

    def chunks() -> Iterator[bytes]:
        yield json.dumps({"path": os.path.relpath(source.resolve()), "sizes": sizes}).encode() + b"\n"
        for name, size in sizes.items():
            digest = hashlib.sha256()
            with (source / name).open("rb") as file:
                for chunk in _chunks(file, size):
                    digest.update(chunk)
                    yield chunk
            yield digest.digest()

    return chunks(), 1 + sum(1 - size // -_CHUNK for size in sizes.values())


def receive(
    file: IO[bytes],
    target: Path | None,
    overwrite: bool,
    progress: Progress = lambda chunks, _: chunks,
    check: Callable[[Path], None] = lambda _: None,
) -> Path:
    """Put a stream's files at `target`, or else at the sender's path, once all are whole and `check` has passed them.

    Files that are there already stay. One that differs is replaced only with `overwrite`.
    """
    header = json.loads(file.readline() or "null")
    if not header:
        raise EOFError("Nothing was sent")
    sizes: dict[str, int] = header["sizes"]
    if any(Path(name).is_absolute() or ".." in Path(name).parts for name in [*sizes, header["path"] * (not target)]):
        raise RefusedError(f"{header['path']} leads out of its folder")
    target = target or Path(header["path"])
    target /= Path(header["path"]).name if "" in sizes and target.is_dir() else ""
    target.parent.mkdir(parents=True, exist_ok=True)
    near = target if target.is_dir() else target.parent
    if sum(sizes.values()) > shutil.disk_usage(near).free:
        raise RefusedError(f"The files take {sum(sizes.values()) / 1e9:.3g} GB, which {near} has no room for")
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=near) as temporary:
        staged = Path(temporary, "files")

        def written() -> Iterator[bytes]:
            for name, size in sizes.items():
                digest = hashlib.sha256()
                (staged / name).parent.mkdir(parents=True, exist_ok=True)
                with (staged / name).open("wb") as output:
                    for chunk in _chunks(file, size):
                        digest.update(chunk)
                        output.write(chunk)
                        yield chunk
                if b"".join(_chunks(file, digest.digest_size)) != digest.digest():
                    raise EOFError(f"{target / name} was damaged on its way")

        for _ in progress(written(), -sum(size // -_CHUNK for size in sizes.values())):
            pass
        check(staged)
        for name in sizes:
            path = target / name
            if path.is_dir() or any(map(Path.is_file, path.parents)):
                raise RefusedError(f"{path} cannot be a file there. Name another TO")
            if path.exists() and not overwrite and not filecmp.cmp(path, staged / name, shallow=False):
                raise RefusedError(f"{path} exists, with other content. Add OVERWRITE=1, or name another TO")
        for name in sorted(sizes, key=lambda name: name.endswith("report.json")):  # which marks a run as finished
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (staged / name).replace(target / name)
    return target


def main(action: str, *arguments: str) -> int:
    """In the pod, whose working folder is the claim."""
    try:
        if action == "send":
            sys.stdout.buffer.writelines(stream(Path(arguments[0]), arguments[1:])[0])
        elif action == "receive":
            print(receive(sys.stdin.buffer, Path(arguments[0]), arguments[1] == "overwrite"))
        else:
            tempfile.NamedTemporaryFile(dir=".").close()
            print(
                json.dumps([name for name in arguments if not (Path(name).exists() or glob.glob(name, recursive=True))])
            )
    except (RefusedError, OSError, EOFError) as error:
        print(error, file=sys.stderr)
        return (
            EXIT_UNWRITABLE
            if isinstance(error, PermissionError)
            else EXIT_REFUSED
            if isinstance(error, RefusedError)
            else 1
        )
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
