"""Once memory has been taken back, no writer touches it, wherever that writer had got to."""

import random
import signal
import time

import pytest

from fabric import Fabric
from launch import wait_until
from peer import (KIB, SHORT_TIMEOUT, Opcode, Peer, QueuePair, Status, any_of, connect,
                  wait_for_progress)

ROUNDS = 40
TARGET_BYTES = 256 * KIB

# Free in any process, so the program that an exec brings can map it too.
FIXED_ADDRESS = 64 << 30


@pytest.fixture
def writer(fabric: Fabric) -> Peer:
    peer = fabric.peer(4 * TARGET_BYTES)
    peer("fill", seed=1, bytes=4 * TARGET_BYTES)
    return peer


def start_writing(writer: Peer, target: Peer, seed: int, chance: random.Random) -> QueuePair:
    qp, _ = connect(writer, target, timeout=SHORT_TIMEOUT)
    qp("stream", sender=seed, opcodes=any_of(Opcode.WRITE), slot_bytes=TARGET_BYTES,
       **qp.remote_memory())
    wait_for_progress(writer, "completed")
    time.sleep(chance.uniform(0, 0.001))
    return qp


def failure_of(qp: QueuePair) -> int:
    wait_until(lambda: qp("report").status, "the writer has failed")
    status = qp("finish").status
    qp("destroy_qp")
    return status


def flicker_until_answered(writer: Peer, target: Peer, chance: random.Random) -> None:
    for _ in range(1000):
        for number in signal.SIGSTOP, signal.SIGCONT:
            writer.signal(number)
            if target.has_answered(chance.uniform(0, 0.0002)):
                return


@pytest.mark.parametrize("writer_is", ["running", "stopped", "flickering"])
@pytest.mark.parametrize("revoked", ["region", "qp"])
def test_what_is_stored_after_revocation_survives(fabric: Fabric, writer: Peer, revoked: str,
                                                  writer_is: str, chance: random.Random) -> None:
    target = fabric.peer(TARGET_BYTES)
    for seed in range(ROUNDS):
        qp = start_writing(writer, target, seed, chance)
        if writer_is == "stopped":
            writer.stop()
        target.ask("revoke_and_zero", qp=qp.remote.number if revoked == "qp" else 0)
        if writer_is == "flickering":
            flicker_until_answered(writer, target, chance)
        target.answer()
        writer.resume()

        status = failure_of(qp)
        assert target("is_zero").zero
        if revoked == "qp":
            assert status == Status.RETRY_EXC_ERR
        else:
            assert status == Status.REM_ACCESS_ERR
            qp.remote("destroy_qp")
            target.rkey = target("register").rkey


@pytest.mark.parametrize("writer_is", ["running", "stopped"])
def test_program_that_replaced_the_target_is_never_written_to(
        fabric: Fabric, writer: Peer, writer_is: str, chance: random.Random) -> None:
    """It has the same process id, and memory at the same address."""
    target = fabric.spawn()
    for seed in range(ROUNDS):
        target.open(TARGET_BYTES, FIXED_ADDRESS)
        qp = start_writing(writer, target, seed, chance)
        if writer_is == "stopped":
            writer.stop()
        assert target("exec").pid == target.pid
        target("map", bytes=TARGET_BYTES, address=FIXED_ADDRESS)
        writer.resume()

        assert failure_of(qp) == Status.RETRY_EXC_ERR
        assert target("is_zero").zero
        target("exec")
