"""The library as a guest in a program that forks, takes signals, or runs under restrictions."""

import errno
import resource

import pytest

import procfs
from fabric import Fabric
from launch import wait_until
from peer import KIB, MIB, Opcode, QueuePair, Type, check_traffic, check_transfer, connect

CAP_IPC_LOCK = 14


def assert_events_work(sender: QueuePair, receiver: QueuePair) -> None:
    receiver("arm")
    check_transfer(sender, Opcode.SEND, 8)
    receiver("cq_event")


def test_inherited_handles_fail_and_the_parent_is_unharmed(fabric: Fabric) -> None:
    peer = fabric.spawn()
    own_descriptors = procfs.descriptors(peer.pid)
    qp, other = connect(peer.open(), fabric.peer())
    check_traffic(qp)

    child = peer("fork").pid
    assert not procfs.mapped_memfds(child)
    assert sorted(procfs.descriptors(child)) == sorted(own_descriptors)
    requests = ["post", "receive", "poll", "arm", "register", "create_qp", "destroy_qp",
                "deregister"]
    errors = {request: peer.errno(request, qp=qp.number, type=Type.RC, opcode=Opcode.SEND,
                                  bytes=8, count=1, at_once=True) for request in requests}
    assert errors == dict.fromkeys(requests, errno.EIO)
    peer("close_context")
    assert peer("exit").wait_status == 0

    check_traffic(qp)
    check_traffic(other)
    assert_events_work(other, qp)
    peer("close")


@pytest.mark.parametrize("closes_first", [True, False])
def test_forked_child_opens_the_device_afresh(fabric: Fabric, closes_first: bool) -> None:
    peer, other = fabric.peer(), fabric.peer()
    parents_qp, others_qp = connect(peer, other)
    parents_memory = peer.address, peer.rkey

    peer("fork")
    if closes_first:
        peer("close_context")
    for qp in connect(peer.open(), other):
        check_traffic(qp)
    assert peer("exit").wait_status == 0

    peer.address, peer.rkey = parents_memory
    check_traffic(parents_qp)
    check_traffic(others_qp)


def test_signal_interrupts_the_wait_for_an_event(fabric: Fabric) -> None:
    sender, receiver = connect(fabric.peer(), fabric.peer())
    assert receiver.peer.errno("interrupt_wait") == errno.EINTR
    assert_events_work(sender, receiver)


def test_thread_that_waits_for_an_event_can_be_cancelled(fabric: Fabric) -> None:
    sender, receiver = connect(fabric.peer(), fabric.peer())
    assert receiver("cancel_wait").cancelled
    assert_events_work(sender, receiver)
    receiver("close")


def test_closing_leaves_no_thread_descriptor_or_segment(fabric: Fabric) -> None:
    peer, other = fabric.spawn(), fabric.peer()
    before = sorted(procfs.descriptors(peer.pid))
    for _ in range(3):
        check_traffic(connect(peer.open(), other)[0])
        peer("close")
        assert sorted(procfs.descriptors(peer.pid)) == before
        assert not procfs.mapped_memfds(peer.pid)
        wait_until(lambda: len(procfs.threads(peer.pid)) == 1, "only the main thread is left")


def test_nothing_is_printed(capfd: pytest.CaptureFixture[str], fabric: Fabric) -> None:
    """libfabric finds the inline limit by asking for more until that fails."""
    peer = fabric.peer()
    assert peer.errno("create_qp", type=Type.RC, inline=MIB) == errno.EINVAL
    check_traffic(connect(peer, fabric.peer())[0])
    assert peer.leave() == 0
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("error", ["EPERM", "ENOSYS"])
@pytest.mark.parametrize("when", ["from the start", "later"])
def test_data_moves_where_process_vm_is_refused(fabric: Fabric, error: str, when: str) -> None:
    peers = fabric.spawn(), fabric.spawn()
    if when == "from the start":
        for peer in peers:
            peer("refuse_cross_memory", error=getattr(errno, error))
    qp, _ = connect(*(peer.open() for peer in peers))
    check_traffic(qp)
    if when == "later":
        qp("refuse_cross_memory", error=getattr(errno, error))
        check_traffic(qp)


def test_large_region_needs_no_privilege_or_locked_memory(fabric: Fabric,
                                                          as_ordinary_user: list[str]) -> None:
    limited = ["prlimit", f"--memlock={64 * KIB}", *as_ordinary_user]
    reader, target = (fabric.peer(256 * MIB, outside=limited) for _ in range(2))
    assert procfs.status(target.pid, "Uid") != "0"
    check_transfer(connect(reader, target)[0], Opcode.READ, 256 * MIB)


@pytest.mark.parametrize("when", ["before", "after"])
def test_locking_all_memory_works_and_costs_little(fabric: Fabric, when: str) -> None:
    may_exceed_limit = int(procfs.status("self", "CapEff"), 16) >> CAP_IPC_LOCK & 1
    if not may_exceed_limit and 0 <= resource.getrlimit(resource.RLIMIT_MEMLOCK)[0] < 512 * MIB:
        pytest.skip("this user may lock too little memory")
    peer = fabric.spawn()
    if when == "before":
        peer("lock_memory")
    ends = connect(peer.open(), fabric.peer())
    if when == "after":
        peer("lock_memory")
    for qp in ends:
        check_traffic(qp)
    assert int(procfs.status(peer.pid, "VmRSS")) * KIB < 128 * MIB


def test_valgrind_finds_nothing(fabric: Fabric) -> None:
    log = fabric.folder / "valgrind"
    valgrind = ["valgrind", "--quiet", f"--log-file={log}", "--error-exitcode=99", "--vgdb=no",
                "--leak-check=full", "--child-silent-after-fork=yes"]
    checked = fabric.spawn(inside=valgrind).open()  # It is first, so it starts the agent.
    qp, other = connect(checked, fabric.peer())
    check_traffic(qp)
    check_traffic(other)
    assert_events_work(other, qp)
    checked("close")
    assert (checked.leave(), log.read_text()) == (0, "")
