"""A process may be killed at any instruction, and that harms only its own connections."""

import random
import time
from pathlib import Path

import pytest

import procfs
from fabric import Fabric
from launch import wait_until
from peer import (KIB, MIB, SHORT_TIMEOUT, Opcode, Peer, QueuePair, Status, any_of,
                  assert_sink_is_sound, check_traffic, connect, wait_for_progress)

DEPTH = 32
SLOT_BYTES = 16 * KIB
BATCH = 25

# The survivor's memory holds its receives, and then these.
SCRATCH = DEPTH * SLOT_BYTES
STEADY_COUNTER = SCRATCH + SLOT_BYTES
VICTIMS_COUNTER = STEADY_COUNTER + 8


def start_stream(sender: Peer, survivor: Peer, number: int, counter: int) -> QueuePair:
    """Sends every kind of request. Returns the survivor's end."""
    qp, survivors_end = connect(sender, survivor)
    qp("stream", sender=number, opcodes=any_of(*Opcode), slot_bytes=SLOT_BYTES,
       counter=survivor.address + counter, **qp.remote_memory(SCRATCH))
    return survivors_end


def kill_senders(fabric: Fabric, survivor: Peer, numbers: range, chance: random.Random) -> None:
    ends = []
    for number in numbers:
        victim = fabric.peer(4 * SLOT_BYTES)
        ends.append(start_stream(victim, survivor, number, VICTIMS_COUNTER))
        # The others may die in their first request, which sets things up at the survivor.
        if number % 2:
            wait_for_progress(victim, "completed")
        time.sleep(chance.uniform(0, 0.002))
        assert victim.process.poll() is None
        victim.kill()

    # Destroying a QP discards its unpolled completions, and those receives would not be reposted.
    wait_for_progress(survivor, "found_empty", by=2)
    for end in ends:
        end("destroy_qp")


def assert_no_receive_was_lost(sender: Peer, survivor: Peer) -> None:
    connect(sender, survivor)[0].complete(Opcode.SEND, 8, DEPTH)
    offsets = [survivor("poll", receives=True).offset for _ in range(DEPTH)]
    assert sorted(offsets) == list(range(0, SCRATCH, SLOT_BYTES))


def holdings(pids: list[int]) -> list[int]:
    return [len(held(pid)) for pid in pids for held in (procfs.descriptors, procfs.mapped_memfds)]


def wait_until_released(pids: list[int], before: list[int]) -> None:
    wait_until(lambda: all(now <= then for now, then in zip(holdings(pids), before)),
               f"descriptors and segments are back from {holdings(pids)} to {before}")


def assert_nothing_is_left(fabric: Fabric) -> None:
    fabric.close()
    fabric.wait_until_deserted()
    assert list(fabric.folder.iterdir()) == []
    assert [*Path("/dev/shm").glob("*uroce*"), *Path("/tmp").glob(f"*{fabric.name}*")] == []


@pytest.mark.parametrize("victims, sleeps", [(500, False), (100, True)], ids=["polls", "sleeps"])
def test_survivor_of_killed_senders_loses_nothing(fabric: Fabric, chance: random.Random,
                                                  victims: int, sleeps: bool) -> None:
    """All its connections share one CQ and one SRQ."""
    survivor, steady = fabric.peer(), fabric.peer()
    survivor("create_srq", depth=DEPTH)
    survivor("sink", depth=DEPTH, slot_bytes=SLOT_BYTES, sleeps=sleeps)
    start_stream(steady, survivor, 0, STEADY_COUNTER)

    pids = [survivor.pid, steady.pid, fabric.agent()]
    before = None
    for first in range(1, victims, BATCH):
        kill_senders(fabric, survivor, range(first, first + BATCH), chance)
        wait_for_progress(steady, "adds")
        before = before or holdings(pids)

    sent, got = steady("finish"), survivor("finish", sender=0)
    assert sent.status == Status.SUCCESS
    assert_sink_is_sound(got)
    assert got.received > got.from_sender == sent.sends
    assert survivor("word", offset=STEADY_COUNTER).value == sent.adds
    wait_until_released(pids, before)
    assert_no_receive_was_lost(steady, survivor)
    assert_nothing_is_left(fabric)


def test_death_while_opening_or_closing_leaves_nothing(fabric: Fabric,
                                                       chance: random.Random) -> None:
    qp, _ = connect(fabric.peer(), fabric.peer())
    check_traffic(qp)
    pids = [fabric.agent()]
    before = holdings(pids)
    for number in range(100):
        victim = fabric.peer() if number % 2 else fabric.spawn()
        victim.ask("close" if number % 2 else "open")
        time.sleep(chance.uniform(0, 0.001))
        victim.kill()
    wait_until_released(pids, before)
    check_traffic(qp)


@pytest.mark.parametrize("opcode", Opcode, ids=lambda opcode: opcode.name)
def test_request_to_a_dead_process_runs_out_of_retries(fabric: Fabric, opcode: Opcode) -> None:
    qp, remote = connect(fabric.peer(), fabric.peer(), timeout=SHORT_TIMEOUT)
    qp.complete(Opcode.WRITE, MIB)
    remote("receive", bytes=8, count=2)
    remote.peer.kill()
    qp.post(opcode, 8, 2)
    assert qp.statuses(2) == [Status.RETRY_EXC_ERR, Status.WR_FLUSH_ERR]
