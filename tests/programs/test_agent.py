"""The agent's life: on demand, in the foreground, and cut short."""

import errno
import os
import select
import signal
import socket
import struct
import time
from contextlib import ExitStack

import pytest

import launch
import procfs
from confinement import require_tracing
from fabric import Fabric
from peer import MIB, Event, Opcode, Status, check_traffic, connect

LINGER_S = 2
LATE_TO_EACH_WAIT = ["strace", "-o", os.devnull, "-e", "trace=/^epoll_p?wait$",
                     "-e", "inject=/^epoll_p?wait$:delay_enter=20000"]

# See src/carrier/mailbox.h.
MAIL_BODY = struct.Struct("Ii32x")
MAIL_JOIN = 1
MAIL_CM_LINE = 14
MEMBER_FDS = 4


def test_agent_lives_from_the_first_open_until_after_the_last_process(fabric: Fabric) -> None:
    first = fabric.spawn()
    assert not fabric.agents() and not fabric.listens()
    first.open()
    agent = fabric.agent()
    assert procfs.command_line(agent)[1:] == ["agent", "--fabric", fabric.name, "--listener", "3"]
    assert fabric.listens()

    last = fabric.peer()
    assert first.leave() == 0
    time.sleep(LINGER_S + 0.5)
    assert fabric.agents() == [agent]

    left = time.monotonic()
    assert last.leave() == 0
    fabric.wait_until_deserted()
    assert time.monotonic() - left > LINGER_S / 2

    check_traffic(connect(fabric.peer(), fabric.peer())[0])


def test_agent_is_nothing_to_its_starter(fabric: Fabric) -> None:
    """A shell that reads the starter's output would wait for an agent that held the pipe."""
    pipe = os.pipe()
    starter = fabric.spawn(pass_fds=pipe)
    for end in pipe:
        os.close(end)
    own = set(procfs.descriptors(starter.pid)) - {os.devnull}
    starter.open()

    agent = fabric.agent()
    assert own.isdisjoint(procfs.descriptors(agent))
    assert os.getsid(agent) != os.getsid(starter.pid)

    starter("close")
    fabric.wait_until_deserted()
    children = starter("children")
    assert (children.signals, children.waitable) == (0, False)


def test_processes_that_open_at_once_share_one_agent(fabric: Fabric) -> None:
    peers = [fabric.spawn() for _ in range(8)]
    for peer in peers:
        peer.ask("open")
    for peer in peers:
        peer.answer()
        peer.register()
    fabric.agent()
    for peer in peers[1:]:
        connect(peer, peers[0])[0].complete(Opcode.WRITE, 8)


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGINT], ids=lambda ending: ending.name)
def test_foreground_agent_serves_until_a_signal(fabric: Fabric, ending: signal.Signals) -> None:
    command = [str(launch.UROCE), "agent", "--fabric", fabric.name]
    with launch.started(command) as agent:
        launch.wait_until(fabric.listens, "the agent listens")
        with launch.started(command) as second:
            assert second.status() == 1 and second.output().startswith("uroce: ")

        check_traffic(connect(fabric.peer(), fabric.peer())[0])
        fabric.close()
        if ending == signal.SIGTERM:
            time.sleep(LINGER_S + 0.5)
        assert fabric.agents() == [agent.process.pid]

        agent.process.send_signal(ending)
        agent.finish()
    assert not fabric.listens()


@pytest.mark.parametrize("closes_first", [True, False])
def test_killed_agent_is_a_fatal_error_that_reopening_cures(fabric: Fabric,
                                                            closes_first: bool) -> None:
    peers = fabric.peer(), fabric.peer()
    waiting, _ = connect(*peers)
    waiting("receive", bytes=8, count=1)
    waiting.post(Opcode.SEND, 8)  # The other end has no receive.
    os.kill(fabric.agent(), signal.SIGKILL)

    for peer in peers:
        peer.await_event(Event.DEVICE_FATAL)
    assert waiting.statuses() == [Status.WR_FLUSH_ERR]
    assert waiting.peer("poll", receives=True).status == Status.WR_FLUSH_ERR

    for peer in peers:
        if closes_first:
            peer("close")
        peer.open()
    check_traffic(connect(*peers)[0])


@pytest.mark.parametrize("hard_limit, error", [(4 * MIB, errno.EFBIG), ("unlimited", 0)])
def test_agent_survives_its_starters_limit_on_file_size(fabric: Fabric, hard_limit: int | str,
                                                        error: int) -> None:
    """The table of XRC receive QPs is a file that is larger than that."""
    starter = fabric.peer(outside=["prlimit", f"--fsize={4 * MIB}:{hard_limit}"])
    other = fabric.peer()
    assert other.errno("create_xrc") == error
    check_traffic(connect(starter, other)[0])


def test_new_line_to_the_connection_manager_ends_the_old_one(fabric: Fabric) -> None:
    """A process that gave a line up cannot close the copies that a child has of it."""
    fabric.peer()
    with ExitStack() as stack:
        mailbox = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        mailbox.settimeout(launch.LIMIT_S)
        mailbox.connect(f"\0{fabric.mailbox()}")

        def ask(kind: int, fds: list[int]) -> None:
            socket.send_fds(mailbox, [MAIL_BODY.pack(kind, 0)], fds)
            assert MAIL_BODY.unpack(mailbox.recv(MAIL_BODY.size)) == (kind, 0)

        def open_line() -> list[socket.socket]:
            pairs = [socket.socketpair(type=socket.SOCK_SEQPACKET) for _ in range(2)]
            ask(MAIL_CM_LINE, [theirs.fileno() for _, theirs in pairs])
            for _, theirs in pairs:
                theirs.close()
            return [stack.enter_context(ours) for ours, _ in pairs]

        ask(MAIL_JOIN, [stack.enter_context(open(os.devnull)).fileno()] * MEMBER_FDS)
        old, new = open_line(), open_line()
        assert select.select(old + new, [], [], launch.LIMIT_S)[0] == old


@pytest.mark.parametrize("suite, test", [
    ("cm_processes", "a_port_is_free_as_soon_as_its_holder_is_dead"),
    ("xrc_sharing", "a_domain_ends_with_its_last_process"),
])
def test_slow_agent_lets_no_request_overtake_a_death(fabric: Fabric, suite: str,
                                                     test: str) -> None:
    require_tracing(LATE_TO_EACH_WAIT)
    with launch.started([*LATE_TO_EACH_WAIT, str(launch.UROCE), "agent", "--fabric", fabric.name]):
        launch.wait_until(fabric.listens, "the agent listens")
        program = launch.BUILD / f"tests/behaviour/test_{suite}"
        assert "[  PASSED  ] 1 test" in launch.output([*fabric.launcher(), str(program), test])
