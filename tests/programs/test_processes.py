"""Traffic between living processes: who must run for it, its order, and what it costs."""

import time
from ipaddress import IPv6Address

import pytest

import procfs
from fabric import Fabric
from launch import wait_until
from peer import (GRH_BYTES, KIB, MIB, Opcode, QueuePair, Status, Type, any_of,
                  assert_sink_is_sound, check_datagram, check_traffic, connect)

MULTICAST_QP = 0xffffff


def test_traffic_in_both_directions(fabric: Fabric) -> None:
    for qp in connect(fabric.peer(), fabric.peer()):
        check_traffic(qp)


@pytest.mark.parametrize("size", [8, MIB])
def test_write_and_read_need_nothing_of_a_stopped_target(fabric: Fabric, size: int) -> None:
    active, target = fabric.peer(), fabric.peer()
    qp, _ = connect(active, target)
    target("fill", seed=1, bytes=size)
    target.stop()

    qp.complete(Opcode.READ, size)
    assert active("compare", seed=1, bytes=size).wrong == 0
    active("fill", seed=2, bytes=size)
    qp.complete(Opcode.WRITE, size)

    assert procfs.is_stopped(target.pid)
    target.resume()
    assert target("compare", seed=2, bytes=size).wrong == 0


def test_atomics_of_several_processes_add_up(fabric: Fabric) -> None:
    target = fabric.peer()
    adders = [connect(peer, target)[0] for peer in (target, *(fabric.peer() for _ in range(3)))]
    each = 10000
    for qp in adders:
        qp("stream", opcodes=any_of(Opcode.FETCH_ADD), count=each, slot_bytes=64,
           counter=target.address + 4 * KIB, rkey=target.rkey)
    reports = [qp.peer("finish") for qp in adders]

    total = each * len(adders)
    assert [report.adds for report in reports] == [each] * len(adders)
    assert target("word", offset=4 * KIB).value == total
    assert sum(report.fetched_sum for report in reports) == sum(range(total))


@pytest.mark.parametrize("size", [2, 100, 4 * KIB, 4 * KIB + 1, 64 * KIB, MIB - 1])
def test_last_byte_is_stored_last(fabric: Fabric, size: int) -> None:
    ends = connect(fabric.peer(2 * MIB), fabric.peer(2 * MIB))
    for serves, qp in enumerate(ends):
        qp.peer.ask("volley", qp=qp.number, opcode=Opcode.WRITE, offset=MIB, bytes=size,
                    rounds=500, serves=serves, **qp.remote_memory())
    assert [qp.peer.answer().torn for qp in ends] == [0, 0]


def test_datagrams_of_several_senders_all_arrive(fabric: Fabric) -> None:
    each, size = 1000, KIB
    senders = [QueuePair(fabric.peer(), Type.UD) for _ in range(3)]
    total = each * len(senders)
    receiver = QueuePair(fabric.peer(total * (GRH_BYTES + size)), Type.UD, depth=total)
    receiver.connect(senders[0], gid_index=0)
    receiver("sink", depth=total, slot_bytes=GRH_BYTES + size)

    for qp in senders:
        qp.connect(receiver, gid_index=0)
    for number, qp in enumerate(senders):
        qp("stream", sender=number, opcodes=any_of(Opcode.SEND), count=each, slot_bytes=size)
    assert [qp.peer("finish").sends for qp in senders] == [each] * len(senders)
    wait_until(lambda: receiver("report").received == total, "every datagram has arrived")
    assert_sink_is_sound(receiver("finish"))


@pytest.mark.parametrize("address", ["::ffff:239.1.2.3", "ff0e::1:2:3"])
def test_multicast_reaches_the_members(fabric: Fabric, address: str) -> None:
    group = dict(zip(["gid_high", "gid_low"], divmod(int(IPv6Address(address)), 1 << 64)))
    sender, stays, leaves, dies = qps = [QueuePair(fabric.peer(), Type.UD) for _ in range(4)]
    for qp in qps:
        qp("connect", remote_qp=MULTICAST_QP, grh=True, **group)
    for qp in stays, leaves, dies:
        qp("attach", **group)
    sender("receive", bytes=KIB, count=1)
    check_datagram(sender, [stays, leaves, dies])

    leaves("detach", **group)
    leaves("receive", bytes=KIB, count=1)
    dies.peer.kill()
    check_datagram(sender, [stays])
    assert not leaves.peer.has_receive() and not sender.peer.has_receive()


@pytest.mark.parametrize("size", [8, 64 * KIB])
def test_send_wakes_a_waiting_process(fabric: Fabric, size: int) -> None:
    sender, receiver = connect(fabric.peer(), fabric.peer())
    for _ in range(3):
        receiver("receive", bytes=size, count=1)
        receiver("arm")
        receiver.peer.ask("cq_event")
        assert not receiver.peer.has_answered(0.02)
        sender.complete(Opcode.SEND, size)
        receiver.peer.answer()
        receiver.take_receives(size)


def test_event_driven_receiver_misses_nothing(fabric: Fabric) -> None:
    """The queue is short, so the sender also has to be woken for each new receive."""
    sender, receiver = connect(fabric.peer(), fabric.peer())
    receiver("sink", depth=8, slot_bytes=16 * KIB, sleeps=True)
    sender("stream", opcodes=any_of(Opcode.SEND), count=3000, slot_bytes=16 * KIB)
    assert sender("finish").status == Status.SUCCESS
    report = receiver("finish")
    assert report.received == 3000
    assert_sink_is_sound(report)


def test_idle_processes_and_their_agent_never_wake(fabric: Fabric) -> None:
    sender, receiver = connect(fabric.peer(), fabric.peer())
    check_traffic(sender)
    receiver("receive", bytes=64, count=4)
    receiver("arm")
    pids = [sender.peer.pid, receiver.peer.pid, fabric.agent()]

    def a_while_is_quiet() -> bool:
        before = [procfs.activity(pid) for pid in pids]
        time.sleep(1.5)
        return [procfs.activity(pid) for pid in pids] == before

    wait_until(a_while_is_quiet, "nothing runs")
