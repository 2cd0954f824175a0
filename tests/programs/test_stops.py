"""A sender may be stopped at any instruction, and that keeps no event from another's receiver."""

import random
import time

import procfs
from fabric import Fabric
from launch import wait_until
from peer import (Opcode, QueuePair, Status, any_of, assert_sink_is_sound, connect,
                  wait_for_progress)

ROUNDS = 200
DEPTH = 32
SLOT_BYTES = 64


def test_sender_stopped_at_random_keeps_no_event_from_an_armed_cq(fabric: Fabric,
                                                                  chance: random.Random) -> None:
    receiver, victim, steady = (fabric.peer() for _ in range(3))
    receiver("create_srq", depth=DEPTH)
    receiver("sink", depth=DEPTH, slot_bytes=SLOT_BYTES, sleeps=True)
    sends = {"opcodes": any_of(Opcode.SEND), "slot_bytes": SLOT_BYTES}
    steady_qp, _ = connect(steady, receiver)
    connect(victim, receiver)[0]("stream", sender=0, **sends)

    for number in range(1, ROUNDS + 1):
        wait_for_progress(victim, "completed")
        time.sleep(chance.uniform(0, 0.0005))
        victim.stop()
        # With no event the sink takes only one entry, and then notes that it has overslept.
        steady_qp("stream", sender=number, count=2, **sends)
        assert steady("finish").status == Status.SUCCESS
        wait_until(lambda: receiver("report", sender=number).from_sender == 2, "both have arrived")
        assert_sink_is_sound(receiver("report"))
        victim.resume()


def test_sender_stopped_between_disarming_and_ringing_keeps_no_event(fabric: Fabric) -> None:
    """Chance seldom finds that moment. But a first ring asks the agent, and waits there."""
    receiver = fabric.peer()
    (victim, victims_end), (steady, steadys_end) = (connect(fabric.peer(), receiver) for _ in "ab")
    for qp, end in (victim, victims_end), (steady, steadys_end):
        end("receive", bytes=8, count=2)
        qp.complete(Opcode.SEND, 8)
        end.take_receives(8)
    receiver("arm")

    with fabric.agent_stopped():
        victim.peer.ask("post", qp=victim.number, opcode=Opcode.SEND, bytes=8, count=1)
        wait_until(lambda: procfs.status(victim.peer.pid, "State") == "S", "the victim waits")
        victim.peer.stop()

    receiver.ask("cq_event")
    assert not receiver.has_answered(0.02), "the victim rang, so nothing would be proved"
    steady.complete(Opcode.SEND, 8)
    receiver.answer()


def test_send_that_waits_for_the_agent_holds_up_no_other_qp_or_region(fabric: Fabric) -> None:
    """A small SEND asks the agent at its first ring, by when its entry is in the CQ."""
    sender, receiver = fabric.peer(), fabric.peer()
    qp, end = connect(sender, receiver)
    other_qp = QueuePair(sender)
    other_qp.connect(other_qp)
    end("receive", bytes=SLOT_BYTES, count=2)
    qp.complete(Opcode.SEND, SLOT_BYTES)
    end.take_receives(SLOT_BYTES)
    receiver("arm")

    with fabric.agent_stopped():
        qp("stream", count=1, opcodes=any_of(Opcode.SEND), slot_bytes=SLOT_BYTES)
        assert receiver("poll", receives=True).status == Status.SUCCESS
        other_qp("destroy_qp")
        sender("register")  # The peer forgets the SEND's region, and deregisters this one.
        sender("deregister")
        assert not sender("report").completed, "the SEND did not wait, so nothing was proved"

    report = sender("finish")
    assert (report.completed, report.status) == (1, Status.SUCCESS)
