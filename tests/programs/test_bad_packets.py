"""Packets that uroce must drop, count and keep nothing of."""

import random
from collections import Counter
from contextlib import closing

import procfs
from peer import Type
from roce import MTU, UC, UD, Op, Remote, reth
from wire import OURS, STRANGER, WORD, Wire, bad_packets


def test_bad_packets_are_dropped_and_counted_by_reason(wire: Wire) -> None:
    counts: Counter[str] = Counter()
    for reason, data in bad_packets(wire):
        wire.remote.send_bytes(data)
        counts[reason] += 1
        wire.expect_drops(**counts)
    wire.expect_alive(0)
    assert wire.peer("is_zero").zero


def test_packet_from_another_address_is_dropped(wire: Wire) -> None:
    qp, _ = wire.connect(psn=0)
    with closing(Remote(wire.host, STRANGER, OURS)) as stranger:
        stranger.send(Op.WRITE_ONLY, 0, wire.reth(8) + WORD, qp=qp.number)
    wire.expect_drops(wrong_address=1)
    wire.expect_alive(0)
    assert wire.peer("is_zero").zero


def test_bad_packets_leave_memory_flat(wire: Wire) -> None:
    packets = [data for _, data in bad_packets(wire)]
    pids = wire.peer.pid, wire.fabric.agent()
    usage = []
    for rounds in range(200), range(200, 3200):
        for psn in rounds:
            for data in packets:
                wire.remote.send_bytes(data)
            wire.expect_alive(psn)
        usage.append([(int(procfs.status(pid, "VmData")), len(procfs.descriptors(pid)))
                      for pid in pids])
    assert usage[0] == usage[1]


def test_random_packets_write_nothing_without_a_key(wire: Wire, chance: random.Random) -> None:
    for _ in range(200):
        qp, remote = wire.connect(chance.choice([Type.RC, Type.UC, Type.UD]), psn=0)
        for psn in range(10):
            body = chance.randbytes(chance.choice([0, 4, 16, 28, 40, MTU, MTU + 16]))
            remote.send(chance.choice([0, UC, UD]) | chance.randrange(32), psn // 4, body)
        qp("destroy_qp")
    wire.connect(psn=0x5000)
    wire.remote.send(Op.WRITE_ONLY, 0, reth(0, 0, 0))
    while wire.remote.take().psn:
        continue
    assert wire.peer("is_zero").zero
