"""Fixtures. Each test has a fabric to itself, so several runs can share a machine."""

import os
import random
import secrets
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import pytest

pytest.register_assert_rewrite("peer")

import procfs  # noqa: E402
from fabric import Fabric  # noqa: E402
from host import Host  # noqa: E402
from launch import UROCE, wait_until  # noqa: E402
from peer import PEER  # noqa: E402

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
    os.environ.pop("UROCE_PERSONA", None)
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


@pytest.fixture
def other_fabric(tmp_path: Path) -> Iterator[Fabric]:
    with closing(new_fabric(tmp_path)) as made:
        yield made


@pytest.fixture
def host() -> Iterator[Host]:
    with closing(Host()) as made:
        yield made


@pytest.fixture
def chance(request: pytest.FixtureRequest) -> random.Random:
    seed = request.config.getoption("seed")
    print(f"--seed {seed}")
    return random.Random(seed)
