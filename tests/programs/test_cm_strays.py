"""Packets for the connection manager's QP that are no management datagrams."""

from roce import CM_QKEY, CM_QP, UD, Op, deth
from wire import Wire

MAD = bytes(256)


def test_each_is_dropped_with_its_reason(wire: Wire) -> None:
    _, remote = wire.connect()
    for opcode, body in [(Op.SEND_ONLY, MAD),
                         (UD | Op.SEND_ONLY_IMMEDIATE, deth(CM_QKEY, CM_QP) + bytes(4) + MAD),
                         (UD | Op.SEND_ONLY, deth(CM_QKEY + 1, CM_QP) + MAD)]:
        remote.send(opcode, 0, body, qp=CM_QP)
    wire.expect_drops(wrong_transport=1, bad_mad=1, bad_qkey=1)
    wire.expect_alive(0)
