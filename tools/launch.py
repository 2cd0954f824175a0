"""Find the build, and run commands and server-client pairs that never outlive their caller."""
import contextlib
import os
import re
import shlex
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO

TOOLS = Path(__file__).resolve().parent
BUILD = Path(os.environ.get("UROCE_BUILD", TOOLS.parent / "build")).resolve()
UROCE = BUILD / "bin/uroce"
LIMIT_S = 120.0
LISTEN_LIMIT_S = 20
TCP_LISTEN = "0A"
# What rdma-core's clients and perftest say to a bad service id, or an unsupported one for UD.
NOBODY_LISTENS = re.compile(r"REJECTED, error:? 8|UNREACHABLE, error: 1\b"
                            r"|Unexpected CM event bl blka 8|rdma_connect: Connection refused")
SERVER_ADDRESS = "10.78.0.1"  # Under tools/two-hosts.


class Failed(Exception):
    """A command failed or ran out of time. The text names it and holds what it printed."""


def wait_until(condition: Callable[[], object], what: str, limit_s: float = 20) -> None:
    deadline = time.monotonic() + limit_s
    pause_s = 0.0002
    while not condition():
        if time.monotonic() > deadline:
            raise Failed(f"waited {limit_s:g} s in vain until {what}")
        time.sleep(pause_s)
        pause_s = min(2 * pause_s, 0.02)


def end_group(process: subprocess.Popen[bytes]) -> None:
    """End a session leader and what it started. Once it is reaped its id may be another's."""
    if process.returncode is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


class Job:
    """A running command. Its output goes to a file, so it never blocks on a full pipe."""

    def __init__(self, command: Sequence[str], log: IO[bytes]) -> None:
        self.command = command
        self.log = log
        self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log,
                                        start_new_session=True)

    def output(self) -> str:
        descriptor = self.log.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def status(self, limit_s: float = LIMIT_S) -> int:
        try:
            return self.process.wait(limit_s)
        except subprocess.TimeoutExpired:
            raise self.failure(f"still running after {limit_s:g} s") from None

    def finish(self, limit_s: float = LIMIT_S) -> str:
        """Wait for success, and return the output."""
        if status := self.status(limit_s):
            raise self.failure(f"exit status {status}")
        return self.output()

    def failure(self, reason: str) -> Failed:
        return Failed(f"{shlex.join(self.command)}: {reason}\n{self.output()}")


@contextlib.contextmanager
def started(command: Sequence[str]) -> Iterator[Job]:
    with tempfile.TemporaryFile() as log:
        try:
            job = Job(command, log)
        except FileNotFoundError:
            raise Failed(f"{command[0]}: not found") from None
        try:
            yield job
        finally:
            end_group(job.process)


def output(command: Sequence[str], limit_s: float = LIMIT_S) -> str:
    with started(command) as job:
        return job.finish(limit_s)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def listens(server: Job, port: int) -> bool:
    """Read the server's own socket tables: a trial connection would pass for its one client."""
    if server.process.poll() is not None:
        raise server.failure("ended before it listened")
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError):
            for line in Path(f"/proc/{server.process.pid}/net/{table}").read_text().splitlines():
                _, local, _, state, *_ = line.split()
                if state == TCP_LISTEN and local.endswith(f":{port:04X}"):
                    return True
    return False


def once_accepted(server: Job, run_client: Callable[[], str]) -> str:
    """Nothing shows when an rdma_cm server listens, so run its client until it is not refused."""
    deadline = time.monotonic() + LISTEN_LIMIT_S
    while True:
        try:
            return run_client()
        except Failed as failure:
            may_listen_yet = server.process.poll() is None and time.monotonic() < deadline
            if not (may_listen_yet and NOBODY_LISTENS.search(str(failure))):
                raise Failed(f"{failure}\nThe server printed:\n{server.output()}") from None
        time.sleep(0.05)


def run_pair(command: Sequence[str], limit_s: float = LIMIT_S) -> tuple[str, str]:
    """Run a perftest or pingpong command as server and as client, and return both outputs."""
    port = free_port()
    command = [*command, "-p", str(port)]
    with started(command) as server:
        wait_until(lambda: listens(server, port), f"port {port} listens")
        client_output = once_accepted(server, lambda: output([*command, "127.0.0.1"], limit_s))
        return server.finish(limit_s), client_output


def run_on_two_hosts(server: Sequence[str], client: Sequence[str]) -> str:
    """Run a pair under tools/two-hosts, and return the client's output. It needs root."""
    # two-hosts has a time limit of its own, after which it removes its namespaces.
    return output([str(TOOLS / "two-hosts"), f"{shlex.join(server)} >/dev/null",
                   shlex.join([*client, SERVER_ADDRESS])], 3 * LIMIT_S)


def can_make_hosts() -> bool:
    """Whether tools/two-hosts and tools/rxe-guest can work. A container may refuse even root."""
    probe = ["unshare", "--net", "--mount", "true"]
    return os.geteuid() == 0 and subprocess.run(probe, capture_output=True).returncode == 0


def main(tool: Callable[[], int]) -> None:
    """Run a tool. A failed command gives its message in place of a traceback."""
    try:
        raise SystemExit(tool())
    except Failed as failure:
        raise SystemExit(str(failure)) from None
