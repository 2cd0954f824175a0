"""--pcap: what tshark makes of the file, and that each packet is in it once."""

import os
import re
import subprocess
from pathlib import Path

import pytest

import capture
import launch
from fabric import Fabric
from host import Host, require_ipv6
from peer import KIB, Opcode, Peer, Type, check_transfer, connect
from roce import Op

PAGE_BYTES = 4096
CM_REQUEST, CM_REJECT = "0010", "0012"
TRIES_FOR_A_LISTENER = 4


@pytest.fixture
def path(tmp_path: Path) -> Path:
    return tmp_path / "packets.pcap"


def tshark(path: Path, *fields: str) -> list[list[str]]:
    """The only settings turn checks on."""
    text = subprocess.run(
        ["tshark", "-n", "-r", str(path), "-oip.check_checksum:TRUE", "-oudp.check_checksum:TRUE",
         "-Tfields", *(f"-e{field}" for field in fields)],
        check=True, capture_output=True, text=True, timeout=launch.LIMIT_S).stdout
    return [line.split("\t") for line in text.splitlines()]


def start(fabric: Fabric, path: Path | None, *options: str, host: Host | None = None) -> Peer:
    fabric.options = [*(["--pcap", str(path)] if path else []), *options]
    return fabric.peer(outside=host.as_user if host else [])


def exchange(first: Peer, second: Peer, gid_index: int | None = None) -> list[tuple[int, int]]:
    """Returns the QP and PSN of each packet. UC sends none twice, however busy the machine."""
    ends = connect(first, second, Type.UC, gid_index=gid_index)
    for qp in ends:
        check_transfer(qp, Opcode.SEND, 3 * KIB)
    return [(qp.remote.number, psn) for qp in ends for psn in range(3)]


def listed(path: Path) -> list[tuple[int, int]]:
    frames = capture.frames(path)
    assert all(frame.has_right_icrc for frame in frames)
    return [(frame.qp, frame.psn) for frame in frames]


@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
def test_tshark_decodes_a_connection(fabric: Fabric, host: Host, path: Path, address: str) -> None:
    if ":" in address:
        require_ipv6()
    rping = f"rping -C 2 -a {address}"
    script = f"""mkdir deep; cd deep; {rping} -s &
        for try in $(seq 400); do {rping} -c && wait $! && exit; sleep 0.05; done; false"""
    launch.output([*host.as_user, "env", "-C", str(path.parent),
                   *fabric.launcher("--pcap", path.name), "sh", "-c", script])
    rows = tshark(path, "udp.dstport", "udp.checksum.status", "ip.checksum.status",
                  "infiniband.bth.opcode", "_ws.col.Info", "infiniband.cm.rep.tgtackdelay")
    assert {tuple(row[:3]) for row in rows} == {("4791", "1", "" if ":" in address else "1")}
    assert {Op.SEND_ONLY, Op.WRITE_ONLY, Op.READ, Op.ACK} <= {int(row[3]) for row in rows}
    text = " ".join(row[4] for row in rows)
    for message in "ConnectRequest", "ConnectReply", "ReadyToUse", "DisconnectRequest":
        assert f"CM: {message}" in text
    delay, = {int(row[5], 16) for row in rows if "ConnectReply" in row[4]}
    device = launch.output([*fabric.launcher(), "ibv_devinfo", "-v"])
    assert re.search(rf"local_ca_ack_delay:\s+{delay}$", device, re.MULTILINE)


@pytest.mark.parametrize("second_file", ["packets.pcap", "other.pcap", None])
@pytest.mark.parametrize("is_remote", [False, True])
def test_each_packet_is_there_once(fabric: Fabric, host: Host, path: Path, is_remote: bool,
                                   second_file: str | None) -> None:
    files = path, second_file and path.with_name(second_file)
    peers = [start(fabric, file, *(["--address", address] if is_remote else []), host=host)
             for file, address in zip(files, ["127.0.0.2", "127.0.0.3"])]
    sent = exchange(*peers, gid_index=0)
    for file in filter(None, files):
        assert listed(file) == sent


@pytest.mark.parametrize("server_captures", [False, True])
def test_a_remote_cm_message_is_there_once(fabric: Fabric, host: Host, path: Path,
                                           server_captures: bool) -> None:
    pcap = ["--pcap", str(path)]
    fabric.options = ["--address", "127.0.0.2", *(pcap if server_captures else [])]
    fabric.peer(outside=host.as_user)
    result = fabric.run(["--address", "127.0.0.3", *pcap], "rping", "-c", "-a", "127.0.0.2",
                        outside=host.as_user)
    assert "REJECTED" in result.stderr
    kinds = [frame.body[24:26].hex() for frame in capture.frames(path)]
    assert kinds == [CM_REQUEST, CM_REJECT] * TRIES_FOR_A_LISTENER


def test_an_ordinary_user_can_capture(fabric: Fabric, as_ordinary_user: list[str]) -> None:
    fabric.options = ["--pcap", "packets"]
    sent = exchange(*(fabric.peer(outside=as_ordinary_user) for _ in range(2)))
    assert listed(fabric.folder / "packets") == sent


def test_a_crash_loses_nothing(fabric: Fabric, path: Path) -> None:
    peers = [start(fabric, path) for _ in range(2)]
    sent = exchange(*peers)
    for peer in peers:
        peer.kill()
    assert listed(path) == sent and capture.read(path)[1] == 0


def tear(path: Path, kept_bytes: int) -> None:
    """Leaves what a kill in the middle of a write does: part of a record, up to a page's end."""
    header = capture.RECORD_HEADER
    filler = -(path.stat().st_size + header.size + kept_bytes) % PAGE_BYTES
    with path.open("ab") as file:
        file.write(header.pack(1, 0, filler, filler) + bytes(filler))
        file.write((header.pack(1, 0, 1000, 1000) + bytes(1000))[:kept_bytes])


@pytest.mark.parametrize("kept_bytes", [6, 16, 500])
def test_half_a_record_is_mended(fabric: Fabric, path: Path, kept_bytes: int) -> None:
    peers = [start(fabric, path) for _ in range(2)]
    tear(path, kept_bytes)
    sent = exchange(*peers)
    assert [(frame.qp, frame.psn) for frame in capture.frames(path)[-len(sent):]] == sent
    tear(path, kept_bytes)
    peers[0].kill()
    launch.wait_until(lambda: capture.read(path)[1] == 0, "the agent has mended the end")


def test_only_the_option_starts_a_file_over(fabric: Fabric, path: Path) -> None:
    path.write_text("an earlier file, which is longer than the header of a capture")
    peers = [start(fabric, path) for _ in range(2)]
    sent = exchange(*peers)
    assert [peer.leave() for peer in peers] == [0, 0]
    launch.output(["env", f"UROCE_PCAP={path}", *fabric.launcher(), "true"])
    assert listed(path) == sent
    assert f"export UROCE_PCAP='{path}';" in launch.output(
        ["env", "-C", str(path.parent), str(fabric.uroce), "env", "--pcap", path.name])
    assert capture.read(path) == ([], 0)


def test_a_file_that_is_full_harms_no_program(fabric: Fabric, path: Path,
                                              capfd: pytest.CaptureFixture[str]) -> None:
    peers = [start(fabric, path), start(fabric, None)]
    launch.output(["prlimit", f"--pid={peers[0].pid}", f"--fsize={64 << 20}"])
    os.truncate(path, 64 << 20)
    qp, _ = connect(*peers, Type.UC)
    check_transfer(qp, Opcode.SEND, 3 * KIB)
    assert capfd.readouterr().err.count("stops capturing packets: File too large") == 1


@pytest.mark.parametrize("name, reason", [
    ("missing/packets", "No such file"), (".", "Is a directory"), ("/dev/null", "not a regular"),
])
def test_an_unusable_file_is_refused(fabric: Fabric, name: str, reason: str) -> None:
    result = fabric.run(["--pcap", name], "echo", "started")
    assert (result.returncode, result.stdout) == (125, "")
    assert f"cannot capture packets in '{name}'" in result.stderr and reason in result.stderr


def test_an_inherited_name_spoils_no_other_file(fabric: Fabric, path: Path) -> None:
    path.write_text("precious")
    result = fabric.run([], "true", env=os.environ | {"UROCE_PCAP": str(path)})
    assert (result.returncode, path.read_text()) == (125, "precious")
