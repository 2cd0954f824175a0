"""Fixtures. Each test has a fabric to itself, so several runs can share a machine."""

import os
import pwd
import random
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import pytest

pytest.register_assert_rewrite("peer", "roce", "wire")

import procfs  # noqa: E402
from confinement import as_nobody  # noqa: E402
from explained import Explanations  # noqa: E402
from fabric import Fabric, copy_build  # noqa: E402
from host import Host, TwoHosts  # noqa: E402
from launch import UROCE, output, wait_until  # noqa: E402
from peer import PEER  # noqa: E402
from wire import Wire  # noqa: E402

RUN_NAME = f"test-{secrets.token_hex(4)}"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--seed", type=int, default=1,
                     help="seeds the moments at which tests stop and kill processes")


@pytest.fixture(scope="session", autouse=True)
def whole_run() -> Iterator[None]:
    for program in UROCE, PEER:
        if not program.exists():
            pytest.exit(f"{program} is missing: run make, or set UROCE_BUILD", returncode=1)
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    for variable in re.findall(r"\[(UROCE_\w+)\]", output([str(UROCE), "run", "--help"])):
        os.environ.pop(variable, None)
    yield
    # Agents linger for a moment, so waiting for each after its own test would be slow.
    wait_until(lambda: not any(name.startswith(RUN_NAME) for name in procfs.agents().values()),
               "every agent has ended")


def new_fabric(folder: Path) -> Fabric:
    return Fabric(f"{RUN_NAME}-{secrets.token_hex(4)}", folder)


@pytest.fixture
def fabric(tmp_path: Path) -> Iterator[Fabric]:
    with closing(new_fabric(tmp_path)) as made:
        yield made


@pytest.fixture(params=[[], ["--wire"]], ids=["local", "wire"])
def carrier(request: pytest.FixtureRequest) -> list[str]:
    """The options for each carrier in turn."""
    return request.param


@pytest.fixture
def said(fabric: Fabric) -> Iterator[Explanations]:
    with closing(Explanations(fabric)) as made:
        yield made


@pytest.fixture
def other_fabric(tmp_path: Path) -> Iterator[Fabric]:
    with closing(new_fabric(tmp_path)) as made:
        yield made


@pytest.fixture
def as_ordinary_user(fabric: Fabric) -> Iterator[list[str]]:
    """A wrapping command. For root it becomes nobody, who gets a copy of the build to read."""
    if os.geteuid():
        yield []
        return
    nobody = pwd.getpwnam("nobody")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        fabric.folder = Path(folder)
        fabric.uroce = copy_build(fabric.folder)
        fabric.program = Path(shutil.copy(PEER, folder))
        for path in fabric.folder, *fabric.folder.rglob("*"):
            os.lchown(path, nobody.pw_uid, nobody.pw_gid)
        yield as_nobody()


@pytest.fixture
def host() -> Iterator[Host]:
    with closing(Host()) as made:
        yield made


@pytest.fixture
def hosts() -> Iterator[TwoHosts]:
    with closing(TwoHosts()) as made:
        yield made


@pytest.fixture
def wire(fabric: Fabric, host: Host) -> Iterator[Wire]:
    with closing(Wire(fabric, host)) as made:
        yield made


@pytest.fixture
def chance(request: pytest.FixtureRequest) -> random.Random:
    seed = request.config.getoption("seed")
    print(f"--seed {seed}")
    return random.Random(seed)
