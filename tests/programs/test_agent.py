"""The agent's life: on demand, in the foreground, and cut short."""

import errno
import os
import signal
import time

import pytest

import launch
import procfs
from fabric import Fabric
from peer import MIB, Event, Opcode, Status, check_traffic, connect

LINGER_S = 2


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
