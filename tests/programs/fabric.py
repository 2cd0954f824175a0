"""The processes of one test, under a fabric name that nothing else uses."""

import os
import re
import shutil
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import procfs
from launch import BUILD, LIMIT_S, UROCE, output, wait_until
from peer import MIB, PEER, Peer


def copy_build(prefix: Path) -> Path:
    """Returns the copy's `uroce` command."""
    shutil.copytree(BUILD / "bin", prefix / "bin")
    shutil.copytree(BUILD / "lib/uroce", prefix / "lib/uroce", symlinks=True)
    return prefix / "bin/uroce"


def pass_behaviour_test(launcher: Sequence[str], suite: str, test: str) -> None:
    """For one that needs surroundings which ctest does not give it."""
    program = BUILD / f"tests/behaviour/test_{suite}"
    assert "[  PASSED  ] 1 test" in output([*launcher, str(program), test])


class Fabric:
    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self.folder = folder  # Where peers work, and would leave any file.
        self.uroce = UROCE
        self.program = PEER
        self.options: list[str] = []  # Of `uroce run`, for the peers that start from now on.
        self.stderr: IO[bytes] | None = None  # Likewise.
        self.peers: list[Peer] = []

    def launcher(self, *options: str) -> list[str]:
        return [str(self.uroce), "run", "--fabric", self.name, *options, "--"]

    def run(self, options: Sequence[str], *command: str | bytes | Path, outside: Sequence[str] = (),
            **extra: Any) -> subprocess.CompletedProcess[str]:
        """Runs @command to its end in the folder, and keeps its two outputs apart."""
        return subprocess.run([*outside, *self.launcher(*options), *command], cwd=self.folder,
                              capture_output=True, text=True, timeout=LIMIT_S, **extra)

    def spawn(self, outside: Sequence[str] = (), inside: Sequence[str] = (),
              pass_fds: Sequence[int] = ()) -> Peer:
        """Starts a peer, with wrapping commands @outside and @inside of `uroce run`."""
        places = dict.fromkeys(["HOME", "TMPDIR", "XDG_RUNTIME_DIR"], str(self.folder))
        peer = Peer([*outside, *self.launcher(*self.options), *inside, str(self.program)],
                    cwd=self.folder, env=os.environ | places, pass_fds=pass_fds,
                    stderr=self.stderr)
        self.peers.append(peer)
        peer.pid = peer.answer().pid
        return peer

    def peer(self, memory_bytes: int = MIB, outside: Sequence[str] = ()) -> Peer:
        """A peer with the device open and its memory registered."""
        return self.spawn(outside).open(memory_bytes)

    def drops(self, outside: Sequence[str], *options: str) -> dict[str, int]:
        """The counters of `uroce drops` that are not zero."""
        text = output([*outside, str(self.uroce), "drops", "--fabric", self.name, *options])
        return {reason: int(count) for reason, count in map(str.split, text.splitlines())
                if int(count)}

    def agents(self) -> list[int]:
        return [pid for pid, name in procfs.agents().items() if name == self.name]

    def agent(self) -> int:
        """The only agent. While it starts or detaches there may be none, or two."""
        found: list[int] = []

        def is_alone() -> bool:
            found[:] = self.agents()
            return len(found) == 1

        wait_until(is_alone, "there is exactly one agent")
        return found[0]

    @contextmanager
    def agent_stopped(self) -> Iterator[None]:
        agent = self.agent()
        os.kill(agent, signal.SIGSTOP)
        try:
            wait_until(lambda: procfs.is_stopped(agent), "the agent has stopped")
            yield
        finally:
            os.kill(agent, signal.SIGCONT)

    def mailbox(self) -> str | None:
        """The abstract name on which the agent listens."""
        pattern = re.compile(rf"uroce/\d+/{os.geteuid()}/{self.name}")
        return next(filter(pattern.fullmatch, procfs.listening_names()), None)

    def listens(self) -> bool:
        return self.mailbox() is not None

    def wait_until_deserted(self) -> None:
        wait_until(lambda: not self.agents() and not self.listens(), "the agent has ended")

    def close(self) -> None:
        while self.peers:
            self.peers.pop().kill()
