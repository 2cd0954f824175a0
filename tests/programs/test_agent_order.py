"""What a process has given up is gone before the agent serves the next request."""

import ctypes
import os
import select
import socket
import struct
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import pytest

import launch
from confinement import require_tracing
from fabric import Fabric, pass_behaviour_test
from peer import check_traffic, connect

LATE_TO_EACH_WAIT = ["strace", "-o", os.devnull, "-e", "trace=/^epoll_p?wait$",
                     "-e", "inject=/^epoll_p?wait$:delay_enter=20000"]
SYS_PIDFD_GETFD = 438

# See src/carrier/mailbox.h.
BODY = struct.Struct("Ii4xI24x")
JOIN, WAKE, CM_LINE, XRC_DOMAIN_OPEN = 1, 4, 14, 17
MEMBER_FDS = 4


class Member:
    """This process on the agent's socket, so that it can hang up and yet live on."""

    def __init__(self, fabric: Fabric, stack: ExitStack) -> None:
        self.socket = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        self.socket.settimeout(launch.LIMIT_S)
        self.socket.connect(f"\0{fabric.mailbox()}")
        with open(os.devnull) as null:
            self.send(JOIN, [null.fileno()] * MEMBER_FDS)
        assert self.error() == 0

    def send(self, kind: int, fds: list[int], number: int = 0) -> None:
        socket.send_fds(self.socket, [BODY.pack(kind, 0, number)], fds)

    def error(self) -> int:
        return int(BODY.unpack(self.socket.recv(BODY.size))[1])


@pytest.fixture
def stack(fabric: Fabric) -> Iterator[ExitStack]:
    """For descriptors. A peer keeps the agent running meanwhile."""
    fabric.peer()
    with ExitStack() as made:
        yield made


@pytest.mark.parametrize("suite, test", [
    ("cm_processes", "a_port_is_free_as_soon_as_its_holder_is_dead"),
    ("xrc_sharing", "a_domain_ends_with_its_last_process"),
])
def test_slow_agent_lets_no_request_overtake_a_death(fabric: Fabric, suite: str,
                                                     test: str) -> None:
    require_tracing(LATE_TO_EACH_WAIT)
    with launch.started([*LATE_TO_EACH_WAIT, str(launch.UROCE), "agent", "--fabric", fabric.name]):
        launch.wait_until(fabric.listens, "the agent listens")
        pass_behaviour_test(fabric.launcher(), suite, test)


def test_unread_mail_does_not_put_off_a_hang_up(fabric: Fabric, stack: ExitStack) -> None:
    holder, heir = Member(fabric, stack), Member(fabric, stack)
    domain = stack.enter_context(open(fabric.folder / "domain", "w")).fileno()
    holder.send(XRC_DOMAIN_OPEN, [domain], os.O_CREAT | os.O_EXCL)
    assert holder.error() == 0
    with fabric.agent_stopped():
        for _ in range(3):
            holder.send(WAKE, [])
        holder.socket.close()
        heir.send(XRC_DOMAIN_OPEN, [domain], os.O_CREAT | os.O_EXCL)
    assert heir.error() == 0


def test_new_line_to_the_connection_manager_ends_the_old_one(fabric: Fabric,
                                                             stack: ExitStack) -> None:
    """A process that gave a line up cannot close the copies that a child has of it."""
    member = Member(fabric, stack)

    def open_line() -> list[socket.socket]:
        pairs = [socket.socketpair(type=socket.SOCK_SEQPACKET) for _ in range(2)]
        member.send(CM_LINE, [theirs.fileno() for _, theirs in pairs])
        for _, theirs in pairs:
            theirs.close()
        assert member.error() == 0
        return [stack.enter_context(ours) for ours, _ in pairs]

    old, new = open_line(), open_line()
    assert select.select(old + new, [], [], 0)[0] == old


def test_agent_stops_watching_files_that_another_holds(fabric: Fabric, stack: ExitStack) -> None:
    """Any reader of /proc/PID/fdinfo holds them for a moment."""
    agent = fabric.agent()
    entries = Path(f"/proc/{agent}/fdinfo")
    epoll = next(entry for entry in entries.iterdir() if "tfd:" in entry.read_text())
    watches = epoll.read_text().count("tfd:")
    leaver = fabric.peer()

    handle = os.pidfd_open(agent)
    stack.callback(os.close, handle)
    copies = [ctypes.CDLL(None).syscall(SYS_PIDFD_GETFD, handle, int(entry.name), 0)
              for entry in entries.iterdir()]
    if max(copies) < 0:
        pytest.skip("this user may not take another process's descriptors")
    for copy in copies:
        if copy >= 0:
            stack.callback(os.close, copy)

    leaver.kill()
    launch.wait_until(lambda: epoll.read_text().count("tfd:") == watches, "the watches have ended")
    check_traffic(connect(fabric.peer(), fabric.peer())[0])
    assert fabric.agent() == agent
