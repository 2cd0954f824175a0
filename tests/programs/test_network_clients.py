"""Debian's own programs between two hosts, with no privilege; and what others make of a capture."""

import contextlib
import socket
import struct
import threading
from collections.abc import Iterator
from pathlib import Path

import pytest

import launch
import perftest
from fabric import Fabric
from host import Host, TwoHosts, require_ipv6
from peer import Type, check_datagram, check_traffic, connect
from roce import PORT

SERVER, CLIENT, SERVER_V6 = "10.78.0.1", "10.78.0.2", "fd78::1"
IPV6_GID = 5  # After four of the main address, and 127.0.0.1.
TCP_PORT = 18515
LIMIT_S = 60
ETH_P_IP = 0x0800
ETH_P_ALL = 3

PERFTESTS = ["ib_send_{}", "ib_write_{}", "ib_read_{}", "ib_atomic_{}"]


class Pair:
    def __init__(self, fabric: Fabric, hosts: TwoHosts, *options: str) -> None:
        self.hosts = hosts
        self.on_server, self.on_client = ([*host.as_user, *fabric.launcher("--network", *options)]
                                          for host in hosts.both)

    def run(self, server: str, client: str, by_cm: bool = False) -> tuple[str, str]:
        with launch.started([*self.on_server, *server.split()]) as job:
            launch.wait_until(lambda: (by_cm and PORT in self.hosts.server.udp_ports())
                              or launch.listens(job, TCP_PORT), "the server is up")
            text = launch.once_accepted(
                job, lambda: launch.output([*self.on_client, *client.split()], LIMIT_S))
            return job.finish(LIMIT_S), text

    def pingpong(self, kind: str, options: str) -> None:
        command = f"ibv_{kind}_pingpong -c -n 200 -r 100 -s {1024 if kind == 'ud' else 5000}"
        for text in self.run(f"{command} {options}", f"{command} {options} {SERVER}"):
            assert "200 iters in" in text and "invalid data" not in text

    def perftest(self, test: str) -> None:
        _, text = self.run(f"{test} -F", f"{test} -F {SERVER}", by_cm="-R" in test)
        assert len(perftest.parse(test, text)) == 1

    def rping(self, address: str = SERVER) -> None:
        command = f"rping -V -v -C 50 -S 3000 -a {address}"
        _, text = self.run(f"{command} -s", f"{command} -c", by_cm=True)
        assert "rdma-ping-49:" in text and "mismatch" not in text


@pytest.fixture
def pair(fabric: Fabric, hosts: TwoHosts) -> Pair:
    return Pair(fabric, hosts)


@pytest.mark.parametrize("options", ["-g 0", "-g 0 -e"])
@pytest.mark.parametrize("kind", ["rc", "uc", "ud", "srq"])
def test_pingpong(pair: Pair, kind: str, options: str) -> None:
    pair.pingpong(kind, options)


@pytest.mark.parametrize("kind", ["rc", "uc", "ud"])
def test_pingpong_over_ipv6(pair: Pair, kind: str) -> None:
    require_ipv6()
    gid = launch.output([*pair.on_server, "cat",
                         f"/sys/class/infiniband/uroce0/ports/1/gids/{IPV6_GID}"])
    assert gid.startswith("fd78:")
    pair.pingpong(kind, f"-g {IPV6_GID}")


@pytest.mark.parametrize("options", ["", "-R"], ids=["sockets", "rdma_cm"])
@pytest.mark.parametrize("kind", ["lat", "bw"])
@pytest.mark.parametrize("test", PERFTESTS)
def test_perftest(pair: Pair, test: str, kind: str, options: str) -> None:
    # With -R it connects a second time without waiting for the server's listen, and cannot recover
    # if that comes too late, as it may on a busy machine.
    for tries_left in reversed(range(3)):
        try:
            return pair.perftest(f"{test.format(kind)} -n 100 {options}")
        except launch.Failed as failure:
            if not tries_left or "REJECTED; error: 8" not in str(failure):
                raise


def test_rping(pair: Pair) -> None:
    pair.rping()


def test_rping_over_ipv6(pair: Pair) -> None:
    require_ipv6()
    pair.rping(SERVER_V6)


@pytest.mark.parametrize("program", ["ucmatose", "udaddy"])
def test_cm_example(pair: Pair, program: str) -> None:
    for text in pair.run(f"{program} -c 3", f"{program} -c 3 -s {SERVER}", by_cm=True):
        assert "data transfers complete" in text and "return status 0" in text


def test_mckey(pair: Pair) -> None:
    group = "239.1.2.3"
    with launch.started([*pair.on_server, "mckey", "-m", group, "-b", SERVER]) as receiver:
        launch.wait_until(lambda: group in pair.hosts.server.shell("ip maddr show dev eth0"),
                          "the receiver has joined")
        sent = launch.output([*pair.on_client, "mckey", "-m", group, "-b", CLIENT, "-s"], LIMIT_S)
        for text in sent, receiver.finish(LIMIT_S):
            assert "data transfers complete" in text and "return status 0" in text


@pytest.mark.parametrize("in_1000", [10, 50])
@pytest.mark.parametrize("program", ["pingpong", "rping", "ib_write_bw", "ib_read_bw"])
def test_reliable_programs_finish_despite_loss(pair: Pair, program: str, in_1000: int) -> None:
    pair.hosts.lose(in_1000)
    if program == "pingpong":
        pair.pingpong("rc", "-g 0")
    elif program == "rping":
        pair.rping()
    else:
        pair.perftest(f"{program} -n 50")
    # rping sends so few packets that once in a while 1% of them is none.
    assert pair.hosts.have_lost_packets() or (program, in_1000) == ("rping", 10)


@pytest.mark.parametrize("test", ["ib_send_bw -n 50", "ib_read_bw -n 50", "ib_atomic_bw -n 500"])
@pytest.mark.parametrize("transport", ["DC", "XRC"])
def test_dc_and_xrc_finish_despite_loss(fabric: Fabric, hosts: TwoHosts, transport: str,
                                        test: str) -> None:
    hosts.lose(10)
    Pair(fabric, hosts, "--persona", "mlx5").perftest(f"{test} -c {transport}")
    assert hosts.have_lost_packets()


@contextlib.contextmanager
def capture(host: Host, path: Path) -> Iterator[None]:
    """Writes the IPv4 UDP frames of eth0 as a pcap file."""
    ended = threading.Event()
    with host.open_socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(ETH_P_ALL)) as tap:
        tap.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 << 20)
        tap.settimeout(0.1)
        frames = []

        def record() -> None:
            while True:
                is_last = ended.is_set()
                try:
                    frames.append(tap.recv(1 << 16))
                except TimeoutError:
                    if is_last:
                        return

        recorder = threading.Thread(target=record, daemon=True)
        recorder.start()
        try:
            yield
        finally:
            ended.set()
            recorder.join(LIMIT_S)
    path.write_bytes(struct.pack("<IHHiIII", 0xa1b2c3d4, 2, 4, 0, 0, 1 << 16, 1) + b"".join(
        struct.pack("<IIII", 0, 0, len(frame), len(frame)) + frame for frame in frames
        if frame[12:14] == ETH_P_IP.to_bytes(2, "big") and frame[23] == socket.IPPROTO_UDP))


def test_tshark_and_scapy_agree_with_a_capture(fabric: Fabric, pair: Pair, tmp_path: Path) -> None:
    roce = pytest.importorskip("scapy.contrib.roce")
    from scapy.utils import rdpcap

    path = tmp_path / "wire.pcap"
    pair.hosts.split_bursts()
    fabric.options = ["--network"]
    with capture(pair.hosts.server, path):
        pair.rping()
        peers = [fabric.peer(outside=host.as_user) for host in pair.hosts.both]
        sender, receiver = connect(*peers, Type.UD, gid_index=0)
        check_datagram(sender, [receiver])
        check_traffic(connect(*peers, gid_index=0)[0])

    # Wireshark guesses that some payloads are RPC, and then finds them malformed.
    text = launch.output(["tshark", "-n", "-r", str(path), "--disable-protocol", "rpcordma",
                          "-Tfields", "-Eseparator=|", "-einfiniband.bth.opcode",
                          "-einfiniband.mad.attributeid", "-e_ws.malformed"])
    rows = [line.split("|") for line in text.splitlines() if "|" in line]
    assert [row for row in rows if not row[0] or row[2]] == []
    assert {int(row[0]) for row in rows} >= {0, 1, 2, 4, 6, 7, 8, 10, 12, 13, 14, 15, 16, 17, 0x64}
    assert {int(row[1], 16) for row in rows if row[1]} >= {0x10, 0x13, 0x14, 0x15}

    packets = rdpcap(str(path))
    assert len(packets) == len(rows) and any(packet["IP"].id for packet in packets)
    for packet in packets:
        assert packet[roce.BTH].compute_icrc(None) == packet.original[-4:]


def test_two_hosts_tool_joins_a_pair() -> None:
    if not launch.can_make_hosts():
        pytest.skip("tools/two-hosts needs root")
    text = launch.run_on_two_hosts(["true"], ["ip", "route", "get"])
    assert f"{SERVER} dev eth0 src {CLIENT}" in text
