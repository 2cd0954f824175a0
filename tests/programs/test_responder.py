"""uroce as the responder to crafted packets."""

import struct
from collections.abc import Callable
from contextlib import closing

import pytest

from peer import KIB, MIB, Event, State, Status
from roce import MIG_REQ, MTU, PSNS, Op, Remote, Syndrome, ieth, reth
from wire import DATA, FULL, OURS, RNR_TIMER, THEIRS, WORD, Wire, wrong_key

IMMEDIATE = b"\x01\x02\x03\x04"


@pytest.mark.parametrize("first_psn", [0, PSNS - 2, PSNS - 5, PSNS - 8])
def test_each_request_is_served_across_the_psn_wrap(wire: Wire, first_psn: int) -> None:
    qp, remote = wire.connect(psn=first_psn)
    size = 2 * MTU + 5
    qp("receive", bytes=size, count=1)
    remote.send(Op.SEND_FIRST, 0, FULL, wants_ack=False)
    remote.send(Op.SEND_MIDDLE, 1, DATA[MTU:2 * MTU], wants_ack=False)
    remote.send(Op.SEND_LAST, 2, DATA[2 * MTU:size])
    assert remote.expect_answer(2).msn == 1
    qp.take_receives(size)
    assert wire.holds(size)

    remote.send(Op.WRITE_FIRST, 3, wire.reth(size, 8 * KIB) + FULL, wants_ack=False)
    remote.send(Op.WRITE_MIDDLE, 4, DATA[MTU:2 * MTU], wants_ack=False)
    remote.send(Op.WRITE_LAST, 5, DATA[2 * MTU:size])
    assert remote.expect_answer(5).msn == 2
    assert wire.holds(size, 8 * KIB)

    remote.send(Op.READ, 6, wire.reth(size))
    first, middle, last = (remote.take() for _ in range(3))
    assert [(packet.opcode, packet.psn) for packet in (first, middle, last)] == [
        (Op.RESPONSE_FIRST, 6), (Op.RESPONSE_MIDDLE, 7), (Op.RESPONSE_LAST, 8)]
    assert (first.body[4:] + middle.body + last.body[4:], last.msn) == (DATA[:size], 3)

    for psn, (opcode, operand, compare, found) in enumerate([
            (Op.FETCH_ADD, 0x102, 0, 0), (Op.COMPARE_SWAP, 9, 1, 0x102),
            (Op.COMPARE_SWAP, 7, 0x102, 0x102)], 9):
        remote.send(opcode, psn, wire.atomic(operand, compare, offset=16 * KIB))
        packet = remote.take()
        assert (packet.opcode, packet.psn) == (Op.ATOMIC_ACK, psn)
        assert packet.body[4:] == struct.pack(">Q", found)
    assert wire.peer("word", offset=16 * KIB).value == 7


def test_empty_requests_need_no_key(wire: Wire) -> None:
    qp, remote = wire.connect()
    qp("receive", bytes=0, count=2)
    remote.send(Op.SEND_ONLY_IMMEDIATE, 0, IMMEDIATE)
    remote.send(Op.WRITE_ONLY_IMMEDIATE, 1, reth(1, 2, 0) + IMMEDIATE)
    remote.expect_answer(1)
    for _ in range(2):
        entry = wire.peer("poll", receives=True)
        assert (entry.status, entry.bytes, entry.immediate) == (Status.SUCCESS, 0, 0x01020304)
    remote.send(Op.READ, 2, reth(1, 2, 0))
    packet = remote.take()
    assert (packet.opcode, packet.psn, len(packet.body)) == (Op.RESPONSE_ONLY, 2, 4)


@pytest.mark.parametrize("options", [{"flags": 0}, {"flags": MIG_REQ}, {"pkey": 0x7fff},
                                     {"ip_id": 1}, {"ip_id": 0x1234}, {"ip_id": 0xffff}], ids=str)
def test_what_a_sender_may_choose_is_accepted(wire: Wire, options: dict[str, int]) -> None:
    _, remote = wire.connect()
    remote.send(Op.WRITE_ONLY, 0, wire.reth(8) + WORD, **options)
    remote.expect_answer(0)
    assert wire.holds(8)


def test_answer_goes_to_port_4791_whatever_the_source_port(wire: Wire) -> None:
    qp, remote = wire.connect(psn=0)
    with closing(Remote(wire.host, THEIRS, OURS, port=0xc123)) as sender:
        sender.send(Op.WRITE_ONLY, 0, wire.reth(8) + WORD, qp=qp.number)
    remote.expect_answer(0)


def test_ack_request_inside_a_message_is_answered(wire: Wire) -> None:
    _, remote = wire.connect()
    remote.send(Op.WRITE_FIRST, 0, wire.reth(3 * MTU) + FULL, wants_ack=False)
    remote.send(Op.WRITE_MIDDLE, 1, FULL)
    assert remote.expect_answer(1).msn == 0


def test_first_request_in_rtr_establishes_communication(wire: Wire) -> None:
    wire.connect(only_rtr=True)
    wire.expect_alive(0)
    assert wire.peer("async_event").event == Event.COMM_EST


def test_gap_gets_one_nak(wire: Wire) -> None:
    """The packets are too far ahead to be kept."""
    _, remote = wire.connect()
    for expected in 0, 1:
        for ahead in 512, 513, 1000:
            remote.send(Op.WRITE_ONLY, expected + ahead, wire.reth(8) + WORD)
        remote.expect_answer(expected, Syndrome.SEQUENCE)
        wire.expect_alive(expected)
    assert wire.peer("is_zero").zero


def test_flipped_bit_is_dropped_and_the_packet_asked_for_again(wire: Wire) -> None:
    _, remote = wire.connect()
    first = remote.build(Op.WRITE_FIRST, 0, wire.reth(MTU + 1) + FULL, wants_ack=False)
    last = remote.build(Op.WRITE_LAST, 1, DATA[MTU:MTU + 1])
    remote.send_bytes(first[:100] + bytes([first[100] ^ 0x10]) + first[101:])
    remote.send_bytes(last)
    remote.expect_answer(0, Syndrome.SEQUENCE)
    assert wire.peer("is_zero").zero
    remote.send_bytes(first)
    remote.send_bytes(last)
    remote.expect_answer(1)
    assert wire.holds(MTU + 1)


def test_send_with_no_receive_gets_an_rnr_nak_and_then_silence(wire: Wire) -> None:
    qp, remote = wire.connect()
    remote.send(Op.SEND_ONLY, 0, WORD)
    remote.send(Op.SEND_ONLY, 1, WORD)
    remote.expect_answer(0, Syndrome.RNR + RNR_TIMER)
    qp("receive", bytes=8, count=1)
    remote.send(Op.SEND_ONLY, 0, WORD)
    remote.expect_answer(0)
    qp.take_receives(8)


def test_write_with_immediate_needs_a_receive_only_at_its_end(wire: Wire) -> None:
    qp, remote = wire.connect()
    last = IMMEDIATE + DATA[MTU:MTU + 8]
    remote.send(Op.WRITE_FIRST, 0, wire.reth(MTU + 8) + FULL, wants_ack=False)
    remote.send(Op.WRITE_LAST_IMMEDIATE, 1, last)
    remote.expect_answer(1, Syndrome.RNR + RNR_TIMER)
    qp("receive", bytes=0, count=1)
    remote.send(Op.WRITE_LAST_IMMEDIATE, 1, last)
    remote.expect_answer(1)
    qp.take_receives(MTU + 8)
    assert wire.holds(MTU + 8)


@pytest.mark.parametrize("size", [0, 5, MTU, MTU + 5])
def test_send_with_invalidate_shuts_the_window(wire: Wire, size: int) -> None:
    qp, remote = wire.connect()
    key = wire.window()
    qp("receive", bytes=size, count=1)
    last = int(size > MTU)
    if last:
        remote.send(Op.SEND_FIRST, 0, FULL, wants_ack=False)
    remote.send(Op.SEND_LAST_INVALIDATE if last else Op.SEND_ONLY_INVALIDATE, last,
                ieth(key) + DATA[last * MTU:size])
    remote.expect_answer(last)
    entry = wire.peer("poll", receives=True)
    assert (entry.status, entry.bytes, entry.invalidated) == (Status.SUCCESS, size, key)
    remote.send(Op.WRITE_ONLY, last + 1, reth(wire.peer.address, key, 8) + bytes(8))
    remote.expect_answer(last + 1, Syndrome.ACCESS)
    assert wire.holds(size)


def other_key(wire: Wire, **options: int) -> bytes:
    return reth(wire.peer.address, wire.peer("register_again", **options).rkey, 8)


Requests = Callable[[Wire], list[tuple[Op, bytes]]]

# name: the options of the QP, packets of which the last is at fault, the NAK, and the report
FAULTS: dict[str, tuple[dict[str, int], Requests, Syndrome, Status | Event]] = {
    "unknown opcode": (
        {}, lambda w: [(Op.RESERVED, WORD)], Syndrome.INVALID, Event.QP_REQ_ERR),
    "invalidation of a region": (
        {}, lambda w: [(Op.SEND_ONLY_INVALIDATE, ieth(w.peer.rkey))],
        Syndrome.ACCESS, Status.LOC_ACCESS_ERR),
    "invalidation with a wrong tag": (
        {}, lambda w: [(Op.SEND_FIRST, FULL),
                       (Op.SEND_LAST_INVALIDATE, ieth(w.window() ^ 1) + WORD)],
        Syndrome.ACCESS, Status.LOC_ACCESS_ERR),
    "invalidation with no first": (
        {}, lambda w: [(Op.SEND_LAST_INVALIDATE, ieth(w.window()) + WORD)],
        Syndrome.INVALID, Event.QP_REQ_ERR),
    "middle with no first": (
        {}, lambda w: [(Op.SEND_MIDDLE, FULL)], Syndrome.INVALID, Event.QP_REQ_ERR),
    "last with no first": (
        {}, lambda w: [(Op.WRITE_LAST, WORD)], Syndrome.INVALID, Event.QP_REQ_ERR),
    "first twice": (
        {}, lambda w: [(Op.SEND_FIRST, FULL)] * 2, Syndrome.INVALID, Status.REM_INV_REQ_ERR),
    "SEND that ends as a WRITE": (
        {}, lambda w: [(Op.SEND_FIRST, FULL), (Op.WRITE_LAST, WORD)],
        Syndrome.INVALID, Status.REM_INV_REQ_ERR),
    "READ inside a WRITE": (
        {}, lambda w: [(Op.WRITE_FIRST, w.reth(2 * MTU) + FULL), (Op.READ, w.reth(8))],
        Syndrome.INVALID, Event.QP_REQ_ERR),
    "WRITE that the QP forbids": (
        {"rights": 0}, lambda w: [(Op.WRITE_ONLY, w.reth(0))], Syndrome.INVALID, Event.QP_REQ_ERR),
    "READ that the QP forbids": (
        {"rights": 0}, lambda w: [(Op.READ, w.reth(8))], Syndrome.INVALID, Event.QP_REQ_ERR),
    "atomic that the QP forbids": (
        {"rights": 0}, lambda w: [(Op.FETCH_ADD, w.atomic(1))], Syndrome.INVALID, Event.QP_REQ_ERR),
    "misaligned atomic": (
        {}, lambda w: [(Op.FETCH_ADD, w.atomic(1, offset=4))],
        Syndrome.INVALID, Event.QP_ACCESS_ERR),
    "READ beyond the depth": (
        {"reads": 0}, lambda w: [(Op.READ, w.reth(8))], Syndrome.INVALID, Event.QP_ACCESS_ERR),
    "first below the MTU": (
        {}, lambda w: [(Op.WRITE_FIRST, w.reth(2 * MTU) + WORD)],
        Syndrome.INVALID, Event.QP_ACCESS_ERR),
    "middle below the MTU": (
        {}, lambda w: [(Op.SEND_FIRST, FULL), (Op.SEND_MIDDLE, WORD)],
        Syndrome.INVALID, Status.REM_INV_REQ_ERR),
    "only above the MTU": (
        {}, lambda w: [(Op.WRITE_ONLY, w.reth(MTU + 8) + FULL + WORD)],
        Syndrome.INVALID, Event.QP_ACCESS_ERR),
    "WRITE longer than its RETH": (
        {}, lambda w: [(Op.WRITE_ONLY, w.reth(4) + WORD)], Syndrome.INVALID, Event.QP_ACCESS_ERR),
    "WRITE shorter than its RETH": (
        {}, lambda w: [(Op.WRITE_FIRST, w.reth(2 * MTU) + FULL), (Op.WRITE_LAST, WORD)],
        Syndrome.INVALID, Event.QP_ACCESS_ERR),
    "SEND larger than the receive": (
        {}, lambda w: [(Op.SEND_FIRST, FULL), (Op.SEND_MIDDLE, FULL), (Op.SEND_LAST, WORD)],
        Syndrome.INVALID, Status.LOC_LEN_ERR),
    "WRITE with a wrong key": (
        {}, lambda w: [(Op.WRITE_ONLY, wrong_key(w) + WORD)], Syndrome.ACCESS, Event.QP_ACCESS_ERR),
    "READ with a wrong key": (
        {}, lambda w: [(Op.READ, wrong_key(w))], Syndrome.ACCESS, Event.QP_ACCESS_ERR),
    "WRITE with immediate and a wrong key": (
        {}, lambda w: [(Op.WRITE_ONLY_IMMEDIATE, wrong_key(w) + IMMEDIATE + WORD)],
        Syndrome.ACCESS, Status.LOC_ACCESS_ERR),
    "WRITE that would end past the region": (
        {}, lambda w: [(Op.WRITE_FIRST, w.reth(MTU + 1, MIB - MTU) + FULL)],
        Syndrome.ACCESS, Event.QP_ACCESS_ERR),
    "READ whose range wraps": (
        {}, lambda w: [(Op.READ, reth(2**64 - 4, w.peer.rkey, 8))],
        Syndrome.ACCESS, Event.QP_ACCESS_ERR),
    "atomic before the region": (
        {}, lambda w: [(Op.FETCH_ADD, w.atomic(1, offset=-8))],
        Syndrome.ACCESS, Event.QP_ACCESS_ERR),
    "key of another PD": (
        {}, lambda w: [(Op.WRITE_ONLY, other_key(w, other_pd=True) + WORD)],
        Syndrome.ACCESS, Event.QP_ACCESS_ERR),
    "key without the right": (
        {}, lambda w: [(Op.WRITE_ONLY, other_key(w, rights=0) + WORD)],
        Syndrome.ACCESS, Event.QP_ACCESS_ERR),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_faulty_request_gets_its_nak_and_report(wire: Wire, fault: str) -> None:
    options, requests, syndrome, report = FAULTS[fault]
    qp, remote = wire.connect(**options)
    qp("receive", bytes=2 * MTU, count=2)
    packets = requests(wire)
    for psn, (opcode, body) in enumerate(packets):
        remote.send(opcode, psn, body, wants_ack=False)
    # Packets that come together are placed together, so the NAK may name any of the message's.
    nak = remote.take_first(lambda packet: packet.syndrome != Syndrome.ACK)
    assert (nak.opcode, nak.syndrome) == (Op.ACK, syndrome)
    assert nak.psn == len(packets) - 1 or (report is Status.LOC_LEN_ERR and nak.psn < len(packets))

    statuses = [wire.peer("poll", receives=True).status for _ in range(2)]
    if isinstance(report, Event):
        assert statuses == [Status.WR_FLUSH_ERR] * 2
        assert wire.peer("async_event").event == report
    else:
        assert statuses == [report, Status.WR_FLUSH_ERR]
    assert qp("query_qp").state == State.ERR
    assert len(packets) > 1 or wire.peer("is_zero").zero


def test_bad_key_in_the_receive_is_an_operational_error(wire: Wire) -> None:
    qp, remote = wire.connect()
    qp("receive_with_bad_key", bytes=8)
    remote.send(Op.SEND_ONLY, 0, WORD)
    remote.expect_answer(0, Syndrome.OPERATION)
    assert wire.peer("poll", receives=True).status == Status.LOC_PROT_ERR
    assert qp("query_qp").state == State.ERR and wire.peer("is_zero").zero


def test_cq_overflow_is_fatal(wire: Wire) -> None:
    wire.peer("close")
    wire.peer("open", entries=1)
    wire.peer.register()
    qp, remote = wire.connect()
    qp("receive", bytes=8, count=100)
    for psn in range(100):
        remote.send(Op.SEND_ONLY, psn, WORD)
    assert [wire.peer("async_event").event for _ in range(2)] == [Event.CQ_ERR, Event.QP_FATAL]


def test_agent_acknowledges_for_a_process_that_has_ended(wire: Wire) -> None:
    qp, remote = wire.connect()
    qp("receive", bytes=8, count=1)
    remote.send(Op.SEND_ONLY, 0, WORD, wants_ack=False)
    qp.take_receives(8)
    wire.peer.kill()
    remote.expect_answer(0)


# Duplicates.

def test_duplicate_send_and_write_are_acknowledged_but_not_executed(wire: Wire) -> None:
    qp, remote = wire.connect()
    qp("receive", bytes=8, count=2)
    for payload in WORD, bytes(8):
        remote.send(Op.SEND_ONLY, 0, payload)
        remote.expect_answer(0)
    for payload in WORD, bytes(8):
        remote.send(Op.WRITE_ONLY, 1, wire.reth(8, KIB) + payload)
        assert remote.expect_answer(1).msn == 2
    qp.take_receives(8)
    assert not wire.peer.has_receive() and wire.holds(8) and wire.holds(8, KIB)


def test_duplicate_invalidation_spares_the_next_grant(wire: Wire) -> None:
    qp, remote = wire.connect()
    qp("receive", bytes=0, count=2)
    for _ in range(2):
        key = wire.window()
        remote.send(Op.SEND_ONLY_INVALIDATE, 0, ieth(key))
        remote.expect_answer(0)
    remote.send(Op.WRITE_ONLY, 1, reth(wire.peer.address, key, 8) + WORD)
    remote.expect_answer(1)
    assert wire.holds(8)


def test_duplicate_leaves_a_message_in_progress_alone(wire: Wire) -> None:
    qp, remote = wire.connect()
    qp("receive", bytes=MTU + 8, count=1)
    wire.expect_alive(0)
    remote.send(Op.SEND_FIRST, 1, FULL, wants_ack=False)
    remote.send(Op.WRITE_ONLY, 0, wrong_key(wire) + WORD)
    remote.send(Op.SEND_FIRST, 1, bytes(MTU), wants_ack=False)
    remote.send(Op.SEND_LAST, 2, DATA[MTU:MTU + 8])
    remote.expect_answer(2)
    qp.take_receives(MTU + 8)
    assert wire.holds(MTU + 8)


def test_duplicate_read_reads_again_from_the_given_psn(wire: Wire) -> None:
    _, remote = wire.connect()
    remote.send(Op.READ, 0, wire.reth(3 * MTU))
    remote.take_request(2)
    wire.peer("fill", seed=1, bytes=3 * MTU)
    remote.send(Op.READ, 1, wire.reth(2 * MTU, MTU))
    packets = remote.take(), remote.take()
    assert [(packet.opcode, packet.psn, packet.body[4:]) for packet in packets] == [
        (Op.RESPONSE_FIRST, 1, DATA[MTU:2 * MTU]), (Op.RESPONSE_LAST, 2, DATA[2 * MTU:3 * MTU])]
    wire.expect_alive(3)


def test_duplicate_read_gets_nothing_through_a_revoked_key(wire: Wire) -> None:
    _, remote = wire.connect()
    remote.send(Op.READ, 0, wire.reth(8))
    assert remote.take().opcode == Op.RESPONSE_ONLY
    wire.peer("deregister")
    remote.send(Op.READ, 0, wire.reth(8))
    remote.send(Op.WRITE_ONLY, 1, reth(0, 0, 0))
    assert remote.take().opcode == Op.ACK


@pytest.mark.parametrize("depth, remembered", [(1, 1), (3, 4), (16, 16)])
def test_duplicate_atomic_gets_the_saved_result(wire: Wire, depth: int, remembered: int) -> None:
    """Soft-RoCE rounds its depth up to a power of two, and may repeat that many."""
    _, remote = wire.connect(reads=depth)
    for psn in [*range(remembered)] * 2:
        remote.send(Op.FETCH_ADD, psn, wire.atomic(1))
        packet = remote.take()
        assert (packet.psn, packet.body[4:]) == (psn, struct.pack(">Q", psn))
    assert wire.peer("word").value == remembered


def test_forgotten_read_and_atomic_are_dropped(wire: Wire) -> None:
    _, remote = wire.connect()
    requests = [(Op.READ, wire.reth(8))] + [(Op.FETCH_ADD, wire.atomic(1))] * 40
    for psn, (opcode, body) in enumerate(requests):
        remote.send(opcode, psn, body)
        assert remote.take().psn == psn
    for psn, (opcode, body) in enumerate(requests[:2]):
        remote.send(opcode, psn, body)
    wire.expect_alive(len(requests))
    assert wire.peer("word").value == 40


def test_ack_of_a_duplicate_never_bears_the_psn_of_an_atomic(wire: Wire) -> None:
    """Soft-RoCE would complete the atomic with no data."""
    _, remote = wire.connect()
    wire.expect_alive(0)
    remote.send(Op.FETCH_ADD, 1, wire.atomic(1))
    assert remote.take().opcode == Op.ATOMIC_ACK
    wire.expect_alive(0)
