"""conda-forge's rdma-core and libfabric, whose RPATH leads to their own libraries.

It downloads them, so `make test` leaves it out. `make newer-builds` runs it.
"""

import re
import shutil
from pathlib import Path

import pytest

import launch
from fabric import Fabric
from host import LINKS, Host

PACKAGES = ["rdma-core>=65", "libfabric>=2"]
DOWNLOAD_LIMIT_S = 900
ADDRESS = "10.1.1.1"
FI_PINGPONG_PORT = 47592


@pytest.fixture(scope="module")
def conda() -> Path:
    if not shutil.which("micromamba"):
        pytest.skip("micromamba is not installed")
    root = launch.BUILD / "conda-forge"
    launch.output(["micromamba", "create", "--yes", "--quiet", "--root-prefix", str(root),
                   "--name", "newer", "--override-channels", "--channel", "conda-forge",
                   *PACKAGES], DOWNLOAD_LIMIT_S)
    return root / "envs/newer"


@pytest.fixture
def on_host(host: Host) -> list[str]:
    """libfabric passes over loopback, and the programs' fixed ports are free here."""
    host.shell(f"{LINKS} ip addr add {ADDRESS}/24 dev first")
    return host.as_user


def with_libfabric(conda: Path) -> list[str]:
    """conda-forge has no fi_info or fi_pingpong, so Debian's are given its library."""
    return ["sh", "-c", 'LD_PRELOAD="$LD_PRELOAD:$0" exec "$@"', f"{conda}/lib/libfabric.so.1"]


@pytest.mark.parametrize("file", ["bin/ibv_devinfo", "bin/rping", "lib/libfabric.so.1"])
def test_uroce_beats_the_rpath_and_has_every_name(conda: Path, fabric: Fabric, file: str) -> None:
    ldd = ["ldd", "-r", str(conda / file)]
    theirs = rf"{re.escape(str(conda))}/\S*lib(ibverbs|rdmacm|efa|mlx5)"
    assert re.search(theirs, launch.output(["env", "LD_LIBRARY_PATH=" + str(
        launch.BUILD / "lib/uroce"), *ldd]))
    report = launch.output([*fabric.launcher(), *ldd])
    assert not re.search(f"{theirs}|undefined|not found|no version", report), report


def test_devinfo(conda: Path, fabric: Fabric) -> None:
    text = launch.output([*fabric.launcher(), f"{conda}/bin/ibv_devinfo", "-v"])
    assert "uroce0" in text and "PORT_ACTIVE" in text and "RoCE v2" in text
    assert not re.search(r"invalid|fail", text, re.IGNORECASE), text


@pytest.mark.parametrize("test", ["rc_pingpong -c", "rc_pingpong -c -N -e", "uc_pingpong -c",
                                  "ud_pingpong -c", "srq_pingpong -c"])
def test_pingpong(conda: Path, fabric: Fabric, test: str, carrier: list[str]) -> None:
    program, *arguments = f"ibv_{test} -g 0 -n 300 -r 100".split()
    for text in launch.run_pair([*fabric.launcher(*carrier), f"{conda}/bin/{program}", *arguments]):
        assert "300 iters in" in text and "invalid data" not in text


@pytest.mark.parametrize("program, server, client, success", [
    ("rping", "-V -C 20 -s", "-V -v -C 20 -c -a", "rdma-ping-19"),
    ("ucmatose", "-c 4", "-c 4 -s", "data transfers complete"),
    ("udaddy", "-c 4", "-c 4 -s", "data transfers complete"),
], ids=["rping", "ucmatose", "udaddy"])
def test_rdma_cm(conda: Path, fabric: Fabric, on_host: list[str], carrier: list[str],
                 program: str, server: str, client: str, success: str) -> None:
    command = [*on_host, *fabric.launcher(*carrier), f"{conda}/bin/{program}"]
    with launch.started([*command, *server.split()]) as job:
        text = launch.once_accepted(
            job, lambda: launch.output([*command, *client.split(), ADDRESS]))
        assert success in text and "mismatch" not in job.finish() + text


def test_libfabric_finds_the_device(conda: Path, fabric: Fabric, on_host: list[str]) -> None:
    fi_info = [*on_host, *fabric.launcher(), *with_libfabric(conda), "fi_info"]
    assert re.search(r"^libfabric: [2-9]\.", launch.output([*fi_info, "--version"]), re.MULTILINE)
    text = launch.output([*fi_info, "-p", "verbs"])
    assert "domain: uroce0" in text
    assert set(re.findall(r"type: FI_EP_(\w+)", text)) == {"MSG", "RDM", "DGRAM"}


@pytest.mark.parametrize("provider, endpoint", [
    ("verbs", "msg"), ("verbs;ofi_rxm", "rdm"), ("verbs", "dgram")])
def test_fi_pingpong(conda: Path, fabric: Fabric, on_host: list[str], carrier: list[str],
                     provider: str, endpoint: str) -> None:
    command = [*on_host, *fabric.launcher(*carrier), *with_libfabric(conda),
               "fi_pingpong", "-c", "-I", "10", "-p", provider, "-e", endpoint]
    with launch.started(command) as server:
        launch.wait_until(lambda: launch.listens(server, FI_PINGPONG_PORT), "the server listens")
        for text in launch.output([*command, ADDRESS]), server.finish():
            assert re.search(r"^1k +10 +=10 ", text, re.MULTILINE), text
