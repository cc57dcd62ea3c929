"""Both Dockerfiles, built by buildah on a local Debian base. No engine, registry or network is used."""

import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from jobs import job_names
from jobs.live.verify import SERVER_CHECKS
from tests.helpers import ROOT, report_of, statuses, wait_for
from tests.integration.programs import compose_services, run

CALLER = 4321  # a user whom the image does not know


@pytest.fixture(scope="module")
def buildah(debian_tools, tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    command = ["buildah", f"--root={folder}/root", f"--runroot={folder}/run", "--storage-driver=overlay"]
    yield command
    run(*command, "rm", "--all")
    run(*command, "rmi", "--all", "--force")


@pytest.fixture(scope="module")
def base(buildah, cache):
    suite = platform.freedesktop_os_release()["VERSION_CODENAME"]
    if not (archive := cache / f"debian-{suite}.tar").exists():
        apt = Path("/etc/apt")
        sources = [path for path in (apt / "sources.list", apt / "sources.list.d/debian.sources") if path.exists()]
        packages = "--include=python3,python3-pip,libgomp1"
        run("mmdebstrap", "--variant=apt", packages, suite, partial := cache / "partial.tar", *sources)
        partial.rename(archive)
    container = run(*buildah, "from", "scratch").strip()
    run(*buildah, "add", container, archive, "/")
    run(*buildah, "config", "--env=PATH=/usr/local/bin:/usr/sbin:/usr/bin", container)
    run(*buildah, "commit", "--rm", container, "localhost/base")
    return "localhost/base"


@pytest.fixture(scope="module")
def context(cache, tmp_path_factory):
    """A checkout with things that must stay out of an image, and with wheels as an air-gapped site collects them."""
    folder = tmp_path_factory.mktemp("context")
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard").splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    for name in (".env", "data/private.jsonl", "runs/private.gguf", "jobs/qat/private.gguf"):
        (folder / name).write_text("# private\n")
    for wheel in (cache / "wheels").glob("*.whl"):
        shutil.copy(wheel, folder / "wheels")
    run(sys.executable, "-m", "venv", bare := tmp_path_factory.mktemp("bare"))
    run(bare / "bin/python", folder / "docker/install.py", "--collect")
    return folder


def build(buildah, base, context, flavour, tag):
    options = ["--isolation=chroot", "--pull-never", "--layers", f"--file=Dockerfile.{flavour}", f"--tag={tag}"]
    arguments = [f"--build-arg=BASE_IMAGE={base}", "--build-arg=PIP_NO_INDEX=1"]
    return run(*buildah, "build", *options, *arguments, ".", cwd=context)


@pytest.fixture(scope="module", params=["cuda", "rocm"])
def image(request, buildah, base, context):
    build(buildah, base, context, request.param, f"localhost/strop:{request.param}")
    return f"localhost/strop:{request.param}"


@pytest.fixture
def inside(buildah, image):
    """The command that runs a program in a new container."""
    container = run(*buildah, "from", "--pull-never", image).strip()
    return lambda *program, options=(): [*buildah, "run", "--isolation=chroot", *options, container, "--", *program]


@pytest.fixture
def as_compose(programs, image, inside, tmp_path):
    """The command that runs a job with its service's user, capabilities, entry point, environment and mounts."""
    for name, mode in (("runs", 0o755), ("data", 0o755), ("cache", 0o1777)):
        (tmp_path / name).mkdir()
        (tmp_path / name).chmod(mode)
    os.chown(tmp_path / "runs", CALLER, CALLER)

    def command(job, *flags):
        service = compose_services(programs, image.partition(":")[2], tmp_path)[job]
        options = [f"--user={service['user']}"]
        options += [f"--env={name}={value}" for name, value in service["environment"].items() if value is not None]
        for mount in service["volumes"]:
            mode = "ro" if mount.get("read_only") else "rw"
            options.append(f"--volume={tmp_path / mount['source']}:{mount['target']}:{mode}")
        return inside(*service["entrypoint"], *flags, options=options)

    return command


@pytest.mark.parametrize("job", job_names())
def test_smoke_passes_and_its_results_belong_to_the_caller(as_compose, tmp_path, job):
    run(*as_compose(job, "--smoke"))
    [folder] = (tmp_path / "runs" / job).iterdir()
    skipped = {name for name, status in statuses(folder).items() if status == "skipped"}
    assert report_of(folder)["status"] == "passed" and skipped == set(SERVER_CHECKS if job == "live" else ())
    assert {path.lstat().st_uid for path in (tmp_path / "runs").rglob("*")} == {CALLER}


def test_a_second_user_of_the_host_has_a_cache_of_their_own(as_compose, tmp_path):
    for user in (CALLER, CALLER + 1):
        os.chown(tmp_path / "runs", user, user)
        run(*as_compose("eval", "--smoke", f"--out=runs/{user}"))
        assert {path.stat().st_uid for path in (tmp_path / "cache").glob(f"user-{user}/**")} == {user}


def test_sigterm_and_exit_codes_pass_through_the_entry_point(as_compose, tmp_path):
    assert "such as 7,8" in run(*as_compose("qat", "--layers=x"), expect=2)
    assert "a folder you can write to" in run(*as_compose("qat", "--smoke", "--out=not-mounted"), expect=2)
    out = f"runs/{uuid.uuid4().hex}"
    process = subprocess.Popen(as_compose("qat", "--smoke", "--steps=5000", f"--out={out}"))
    wait_for((tmp_path / out / "checkpoint/layer-7.safetensors").exists)
    # An engine signals the process that it started. That must by now be the job itself.
    first = process.pid
    while Path(f"/proc/{first}").stat().st_uid != CALLER:
        [first] = [
            pid for task in Path(f"/proc/{first}/task").iterdir() for pid in (task / "children").read_text().split()
        ]
    assert b"-m\0jobs\0qat" in Path(f"/proc/{first}/cmdline").read_bytes()
    os.kill(int(first), signal.SIGTERM)
    assert process.wait(60) == 143


def test_by_itself_it_runs_as_a_user_with_a_writable_home_and_holds_nothing_private(buildah, image, inside):
    config = json.loads(run(*buildah, "inspect", "--type=image", image))["OCIv1"]["config"]
    assert (config["User"], config["Entrypoint"]) == ("1000:1000", ["strop-entrypoint"])
    assert config["Labels"]["org.opencontainers.image.base.name"].startswith("localhost/base")
    script = 'id -u && touch "$HOME/a" && mkdir -p "$HF_HOME" && '
    script += 'find /opt /workspace -name "private*" -o -name ".env" -o -name "*.whl"'
    assert run(*inside("sh", "-c", script)) == "1000\n"
    assert "qat" in run(*inside(*config["Entrypoint"], *config["Cmd"]))


def test_a_change_of_source_installs_no_dependency_again(buildah, base, context, image):
    with (context / "jobs/__init__.py").open("a") as file:
        file.write(f"# {uuid.uuid4()}\n")
    log = build(buildah, base, context, image.partition(":")[2], "localhost/changed")
    assert "Successfully installed strop" in log and "torch-" not in log
