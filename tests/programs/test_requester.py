"""uroce as a requester, whose answers are crafted packets."""

import struct
import time

import pytest

from peer import Opcode, QueuePair, State, Status
from roce import MTU, PSNS, Op, Syndrome, aeth, atomic_eth, ieth, reth
from wire import DATA, FULL, RNR_TIMER, WORD, Wire, post


def is_pending(qp: QueuePair) -> bool:
    return bool(qp.peer.errno("poll", at_once=True))


def settle(wire: Wire, psn: int = 0) -> None:
    """Returns once the requester has seen all that was sent to it."""
    wire.remote.send(Op.WRITE_ONLY, psn, reth(0, 0, 0))
    wire.remote.take_first(lambda packet: (packet.opcode, packet.psn) == (Op.ACK, psn))


@pytest.mark.parametrize("first_psn", [0, PSNS - 1, PSNS - 3])
def test_requests_are_well_formed_across_the_psn_wrap(wire: Wire, first_psn: int) -> None:
    qp, remote = wire.connect(psn=first_psn)
    size = MTU + 5
    wire.peer("fill", seed=1, bytes=size)
    for psn, opcode, first_opcode, header in [(0, Opcode.SEND, Op.SEND_FIRST, b""),
                                              (2, Opcode.WRITE, Op.WRITE_FIRST,
                                               reth(0x1000, 0x77, size))]:
        post(qp, opcode, size)
        first, last = remote.take_request(psn), remote.take_request(psn + 1)
        assert (first.opcode, first.body) == (first_opcode, header + FULL)
        assert (last.opcode, last.body, last.wants_ack) == (first_opcode + 2, DATA[MTU:size], True)
        assert is_pending(qp)
        remote.answer(psn + 1)
        assert qp.statuses() == [Status.SUCCESS]

    post(qp, Opcode.FETCH_ADD, 8)
    packet = remote.take_request(4)
    assert (packet.opcode, packet.body[:20]) == (Op.FETCH_ADD, atomic_eth(0x1000, 0x77, 1)[:20])
    remote.send(Op.ATOMIC_ACK, 4, aeth() + struct.pack(">Q", 0x0102))
    assert qp.statuses() == [Status.SUCCESS] and wire.peer("word").value == 0x0102


def test_send_with_invalidate_names_the_key_in_its_last_packet(wire: Wire) -> None:
    qp, remote = wire.connect()
    wire.peer("fill", seed=1, bytes=MTU + 5)
    for size in 5, MTU + 5:
        post(qp, Opcode.SEND_WITH_INV, size)
    assert [(packet.opcode, packet.body) for packet in map(remote.take_request, range(3))] == [
        (Op.SEND_ONLY_INVALIDATE, ieth(0x77) + DATA[:5]), (Op.SEND_FIRST, FULL),
        (Op.SEND_LAST_INVALIDATE, ieth(0x77) + DATA[MTU:MTU + 5])]


@pytest.mark.parametrize("syndrome, status", [(Syndrome.INVALID, Status.REM_INV_REQ_ERR),
                                              (Syndrome.ACCESS, Status.REM_ACCESS_ERR),
                                              (Syndrome.OPERATION, Status.REM_OP_ERR)])
def test_nak_completes_what_is_before_it_and_flushes_the_rest(wire: Wire, syndrome: Syndrome,
                                                              status: Status) -> None:
    qp, remote = wire.connect()
    post(qp, Opcode.SEND, 8, count=3)
    remote.take_request(2)
    remote.answer(1, syndrome)
    assert qp.statuses(3) == [Status.SUCCESS, status, Status.WR_FLUSH_ERR]
    assert qp("query_qp").state == State.ERR


def test_silence_uses_up_the_retries(wire: Wire) -> None:
    qp, remote = wire.connect(timeout=10, retries=2)
    post(qp, Opcode.SEND, 8, count=2)
    assert qp.statuses(2) == [Status.RETRY_EXC_ERR, Status.WR_FLUSH_ERR]
    for _ in range(3):
        remote.take_request(0)


def test_sequence_nak_goes_back_inside_a_message(wire: Wire) -> None:
    qp, remote = wire.connect()
    wire.peer("fill", seed=1, bytes=3 * MTU)
    post(qp, Opcode.WRITE, 3 * MTU)
    sent = [remote.take_request(psn) for psn in range(3)]
    remote.answer(1, Syndrome.SEQUENCE)
    for packet in sent[1:]:
        again = remote.take_request(packet.psn)
        assert (again.opcode, again.body, again.wants_ack) == (packet.opcode, packet.body, True)
        remote.answer(packet.psn)
    assert qp.statuses() == [Status.SUCCESS]


def test_sequence_nak_spends_no_retry(wire: Wire) -> None:
    qp, remote = wire.connect(retries=0)
    post(qp, Opcode.SEND, 8, count=2)
    remote.take_request(1)
    remote.answer(0, Syndrome.SEQUENCE)
    for psn in 0, 1:
        remote.take_request(psn)
        remote.answer(psn)
    assert qp.statuses(2) == [Status.SUCCESS] * 2


def test_silent_peers_leave_the_window_to_the_others(wire: Wire) -> None:
    for _ in range(8):
        silent, _ = wire.connect(timeout=0, psn=0x100000)
        post(silent, Opcode.READ, 64 * MTU)
    qp, remote = wire.connect()
    post(qp, Opcode.WRITE, 8)
    remote.take_first(lambda packet: packet.opcode == Op.WRITE_ONLY)
    remote.answer(0)
    assert qp.statuses() == [Status.SUCCESS]


def test_rnr_naks_use_up_their_own_retries(wire: Wire) -> None:
    qp, remote = wire.connect(retries=0, rnr_retries=2)
    post(qp, Opcode.SEND, 8)
    for psn in range(3):
        settle(wire, psn)
        remote.take_request(0)
        assert is_pending(qp)
        remote.answer(0, Syndrome.RNR + RNR_TIMER)
    assert qp.statuses() == [Status.RNR_RETRY_EXC_ERR]


def test_sequence_nak_after_an_rnr_nak_neither_ends_the_wait_nor_costs_a_retry(wire: Wire) -> None:
    """Soft-RoCE sends the two together."""
    qp, remote = wire.connect(retries=0)
    post(qp, Opcode.SEND, 8, count=2)
    remote.take_request(1)
    start = time.monotonic()
    remote.answer(0, Syndrome.RNR + 27)
    remote.answer(0, Syndrome.SEQUENCE)
    settle(wire)
    remote.take_request(0)
    assert time.monotonic() - start >= 0.12288
    remote.answer(0)
    remote.take_request(1)
    remote.answer(1)
    assert qp.statuses(2) == [Status.SUCCESS] * 2


@pytest.mark.parametrize("resumes_with", [Op.RESPONSE_FIRST, Op.RESPONSE_MIDDLE])
def test_read_with_a_hole_asks_again_from_there(wire: Wire, resumes_with: Op) -> None:
    """Soft-RoCE resumes with a Middle. A probe may come first, and asks for all that remains."""
    qp, remote = wire.connect()
    post(qp, Opcode.READ, 3 * MTU)
    assert remote.take_request(0).body == reth(0x1000, 0x77, 3 * MTU)
    remote.send(Op.RESPONSE_FIRST, 0, aeth() + FULL)
    remote.send(Op.RESPONSE_LAST, 2, aeth() + DATA[2 * MTU:3 * MTU])
    packet = remote.take_request(1)
    assert packet.opcode == Op.READ
    assert packet.body in (reth(0x1000 + MTU, 0x77, MTU), reth(0x1000 + MTU, 0x77, 2 * MTU))
    header = aeth() if resumes_with == Op.RESPONSE_FIRST else b""
    remote.send(resumes_with, 1, header + DATA[MTU:2 * MTU])
    remote.send(Op.RESPONSE_LAST, 2, aeth() + DATA[2 * MTU:3 * MTU])
    assert qp.statuses() == [Status.SUCCESS] and wire.holds(3 * MTU)


@pytest.mark.parametrize("opcode, response", [(Opcode.READ, Op.RESPONSE_ONLY),
                                              (Opcode.FETCH_ADD, Op.ATOMIC_ACK)])
def test_plain_ack_completes_no_read_or_atomic(wire: Wire, opcode: Opcode, response: Op) -> None:
    qp, remote = wire.connect()
    post(qp, opcode, 8)
    remote.take_request(0)
    remote.answer(0)
    settle(wire)
    assert is_pending(qp)
    remote.send(response, 0, aeth() + b"\x55" * 8)
    assert qp.statuses() == [Status.SUCCESS] and wire.peer("word").value == 0x5555555555555555


def test_read_depth_holds_back_the_next_read(wire: Wire) -> None:
    qp, remote = wire.connect(reads=1)
    post(qp, Opcode.READ, 8, count=2)
    remote.send(Op.WRITE_ONLY, 0, reth(0, 0, 0))
    while (packet := remote.take()).opcode != Op.ACK:
        assert packet.psn == 0
    for psn in 0, 1:
        remote.send(Op.RESPONSE_ONLY, psn, aeth() + WORD)
        assert qp.statuses() == [Status.SUCCESS]
        assert psn or remote.take_request(1).opcode == Op.READ


@pytest.mark.parametrize("opcode, response, payload, status", [
    (Opcode.READ, Op.RESPONSE_ONLY, WORD[:4], Status.LOC_LEN_ERR),
    (Opcode.READ, Op.RESPONSE_ONLY, WORD * 2, Status.LOC_LEN_ERR),
    (Opcode.READ, Op.ATOMIC_ACK, WORD, Status.BAD_RESP_ERR),
    (Opcode.FETCH_ADD, Op.RESPONSE_ONLY, WORD, Status.BAD_RESP_ERR),
    (Opcode.SEND, Op.RESPONSE_ONLY, WORD, Status.BAD_RESP_ERR),
], ids=["short", "long", "atomic for READ", "READ for atomic", "READ for SEND"])
def test_wrong_response_fails_the_request(wire: Wire, opcode: Opcode, response: Op,
                                          payload: bytes, status: Status) -> None:
    qp, remote = wire.connect()
    post(qp, opcode, 8)
    remote.take_request(0)
    remote.send(response, 0, aeth() + payload)
    assert qp.statuses() == [status] and wire.peer("is_zero").zero


def test_own_bad_key_fails_with_nothing_sent(wire: Wire) -> None:
    qp, remote = wire.connect()
    post(qp, Opcode.SEND, 8, spoils_lkey=True)
    assert qp.statuses() == [Status.LOC_PROT_ERR]
    wire.connect()
    wire.expect_alive(0)


def test_stray_and_reserved_answers_and_congestion_notices_are_ignored(wire: Wire) -> None:
    qp, remote = wire.connect(retries=0)
    post(qp, Opcode.SEND, 8)
    remote.take_request(0)
    for psn, syndrome in [(-1, Syndrome.ACK), (1, Syndrome.ACK), (-1, Syndrome.ACCESS),
                          (5, Syndrome.ACCESS), (0, 0x40), (0, 0x64), (0, 0xff)]:
        remote.answer(psn, syndrome)
    remote.send(Op.CNP, 0, bytes(16), wants_ack=False)
    settle(wire)
    assert is_pending(qp)
    remote.answer(0)
    assert qp.statuses() == [Status.SUCCESS]


def test_long_message_ends_against_a_peer_that_answers_only_when_asked(wire: Wire) -> None:
    qp, remote = wire.connect()
    post(qp, Opcode.WRITE, 600 * MTU)
    expected = 0
    while expected < 600:
        packet = remote.take()
        expected += packet.psn == expected
        if packet.wants_ack:
            remote.answer(*((expected, Syndrome.SEQUENCE) if packet.psn >= expected
                            else (expected - 1, Syndrome.ACK)))
    assert qp.statuses() == [Status.SUCCESS]
