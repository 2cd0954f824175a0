"""A card asks for all of a READ at once, where uroce would ask for a part at a time."""

from collections.abc import Iterator
from contextlib import contextmanager

import pytest

from peer import Event, pattern
from roce import MTU, Op, Syndrome, reth
from wire import WORD, Wire

PACKETS = 100  # The responder sends 64 in one turn.
CONTENT = pattern(1, PACKETS * MTU)


@pytest.fixture
def reader(wire: Wire) -> Wire:
    wire.connect(reads=1)
    wire.peer("fill", seed=1, bytes=len(CONTENT))
    return wire


@contextmanager
def arriving_together(wire: Wire) -> Iterator[None]:
    wire.peer.stop()
    yield
    wire.peer.resume()


def ask(wire: Wire, psn: int = 0) -> None:
    wire.remote.send(Op.READ, psn, wire.reth((PACKETS - psn) * MTU, psn * MTU))


def expect_responses(wire: Wire, psn: int = 0) -> None:
    packets = [wire.remote.take() for _ in range(psn, PACKETS)]
    opcodes = [Op.RESPONSE_FIRST, *[Op.RESPONSE_MIDDLE] * (len(packets) - 2), Op.RESPONSE_LAST]
    assert [(packet.psn, packet.opcode) for packet in packets] == list(enumerate(opcodes, psn))
    assert b"".join(packet.body[-MTU:] for packet in packets) == CONTENT[psn * MTU:]


def test_it_is_answered_in_turns_and_again_from_a_loss(reader: Wire) -> None:
    for psn in 0, 3:
        ask(reader, psn)
        expect_responses(reader, psn)
    reader.expect_alive(PACKETS)


def test_no_acknowledgement_passes_its_responses(reader: Wire) -> None:
    with arriving_together(reader):
        ask(reader)
        reader.remote.send(Op.WRITE_ONLY, PACKETS, reth(0, 0, 0))
    expect_responses(reader)
    reader.remote.expect_answer(PACKETS)


def test_no_refusal_passes_its_responses(reader: Wire) -> None:
    with arriving_together(reader):
        ask(reader)
        reader.remote.send(Op.WRITE_ONLY, PACKETS,
                           reth(reader.peer.address, reader.peer.rkey ^ 1, 8) + WORD)
    expect_responses(reader)
    reader.remote.expect_answer(PACKETS, Syndrome.ACCESS)
    reader.peer.await_event(Event.QP_ACCESS_ERR)


def test_one_more_than_the_agreed_depth_is_refused(reader: Wire) -> None:
    with arriving_together(reader):
        ask(reader)
        reader.remote.send(Op.READ, PACKETS, reader.reth(8))
    expect_responses(reader)
    reader.remote.expect_answer(PACKETS, Syndrome.INVALID)
