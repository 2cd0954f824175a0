"""The packets of UC and UD, in both directions."""

import struct
from ipaddress import IPv4Address

from peer import GRH_BYTES, Opcode, State, Status, Type
from roce import MTU, UC, UD, Op, Remote, deth
from wire import OURS, QKEY, THEIRS, WORD, Wire, post, wrong_key


def test_uc_drops_a_broken_message_and_keeps_its_receive(wire: Wire) -> None:
    qp, remote = wire.connect(Type.UC)
    qp("receive", bytes=3 * MTU, count=1)
    remote.send(UC | Op.SEND_FIRST, 0, bytes(MTU))
    remote.send(UC | Op.SEND_LAST, 2, bytes(8))
    remote.send(UC | Op.WRITE_ONLY, 3, wrong_key(wire) + WORD)
    remote.send(UC | Op.SEND_ONLY, 77, WORD)
    qp.take_receives(8)
    assert wire.holds(8) and qp("query_qp").state == State.RTS

    post(qp, Opcode.SEND, 8)
    assert remote.take().opcode == UC | Op.SEND_ONLY
    assert qp.statuses() == [Status.SUCCESS]


def test_datagram_comes_with_its_ip_header(wire: Wire) -> None:
    qp, remote = wire.connect(Type.UD)
    qp("receive", bytes=GRH_BYTES + 8, count=1)
    remote.send(UD | Op.SEND_ONLY, 999, deth(QKEY, Remote.QP) + WORD)
    qp.take_receives(GRH_BYTES + 8)
    assert wire.holds(8, GRH_BYTES)
    assert struct.pack("=Q", wire.peer("word", offset=32).value) == (
        IPv4Address(THEIRS).packed + IPv4Address(OURS).packed)

    post(qp, Opcode.SEND, 8, offset=GRH_BYTES)
    packet = remote.take()
    assert (packet.opcode, packet.body) == (UD | Op.SEND_ONLY, deth(QKEY, qp.number) + WORD)
