"""Addresses, and who can reach whom: network namespaces and fabrics."""

import errno
from ipaddress import IPv6Address

import pytest

import launch
from fabric import Fabric
from host import LINKS, Host
from peer import (SHORT_TIMEOUT, Event, Opcode, Peer, Status, Type, check_datagram, check_traffic,
                  connect)

PORT = "/sys/class/infiniband/uroce0/ports/1"
PORT_ACTIVE = 4
GID_TYPE_ROCE_V2 = 2
ADD_ADDRESS = "ip addr add 10.1.0.1/24 dev first"


@pytest.fixture(params=["loopback", "veth"])
def main_gid(request: pytest.FixtureRequest, host: Host) -> IPv6Address:
    """Sets up the host, and gives the GID of its main address."""
    if request.param == "loopback":
        return IPv6Address("::ffff:127.0.0.1")
    host.shell(LINKS + ADD_ADDRESS)
    return IPv6Address("::ffff:10.1.0.1")


def gid(peer: Peer, index: int) -> IPv6Address:
    entry = peer("gid", index=index)
    assert entry.type == GID_TYPE_ROCE_V2
    return IPv6Address(entry.gid_high << 64 | entry.gid_low)


@pytest.mark.parametrize("gid_index", [0, 1, 3, pytest.param(None, id="no GRH")])
def test_traffic(fabric: Fabric, host: Host, main_gid: IPv6Address, gid_index: int | None) -> None:
    peers = [fabric.peer(outside=host.entrance) for _ in range(2)]
    assert peers[0]("port").state == PORT_ACTIVE
    assert gid(peers[0], gid_index or 0) == main_gid

    check_traffic(connect(*peers, gid_index=gid_index)[0])
    sender, receiver = connect(*peers, Type.UD, gid_index=gid_index)
    check_datagram(sender, [receiver])


def test_verbs_and_sysfs_show_one_gid_table(fabric: Fabric, host: Host,
                                            main_gid: IPv6Address) -> None:
    peer = fabric.peer(outside=host.entrance)
    slots = peer("port").gids
    lines = launch.output([*host.entrance, *fabric.launcher(), "sh", "-c", f"""
        cd {PORT}
        for slot in $(ls gids | sort -n); do
            echo "$(cat gids/$slot),$(cat gid_attrs/types/$slot 2>/dev/null)"
        done"""]).splitlines()
    table = [(IPv6Address(address), kind) for address, kind in (line.split(",") for line in lines)]
    assert len(table) == slots and table[0][0] == main_gid and table[-1][0].is_unspecified

    for index, (address, kind) in enumerate(table):
        if address.is_unspecified:
            assert (peer.errno("gid", index=index), kind) == (errno.ENODATA, "")
        else:
            assert (gid(peer, index), kind) == (address, "RoCE v2")
    assert peer.errno("gid", index=slots) == errno.EINVAL


def test_gids_follow_the_addresses(fabric: Fabric, host: Host) -> None:
    host.shell(LINKS)
    peers = [fabric.peer(outside=host.entrance) for _ in range(2)]
    for change, main in (ADD_ADDRESS, "10.1.0.1"), ("ip addr flush dev first", "127.0.0.1"):
        host.shell(change)
        for peer in peers:
            peer.await_event(Event.GID_CHANGE)
            # One change may raise several events, so this one can be left from the last.
            while gid(peer, 0) != IPv6Address(f"::ffff:{main}"):
                peer.await_event(Event.GID_CHANGE)
        check_traffic(connect(*peers, gid_index=0)[0])


def assert_cannot_meet(writer: Peer, target: Peer) -> None:
    qp, _ = connect(writer, target, timeout=SHORT_TIMEOUT)
    writer("fill", seed=1, bytes=64)
    qp.post(Opcode.WRITE, 64)
    # Nearly always RETRY_EXC_ERR, but both sides may have drawn the same QP number.
    assert qp.statuses() != [Status.SUCCESS]
    assert target("is_zero").zero


def test_fabrics_cannot_meet(fabric: Fabric, other_fabric: Fabric) -> None:
    assert_cannot_meet(fabric.peer(), other_fabric.peer())
    assert fabric.agent() != other_fabric.agent()


def test_namespaces_cannot_meet(fabric: Fabric, host: Host) -> None:
    assert_cannot_meet(fabric.peer(), fabric.peer(outside=host.entrance))
