"""Network namespaces. To uroce each is a host, and making one needs no privilege."""

import subprocess

import pytest

import launch

NEW_HOST = ["unshare", "--map-root-user", "--net", "--mount"]

# Two interfaces that lead only to each other, with no addresses but those that a test gives them.
LINKS = """
    ip link add first type veth peer name second
    for link in first second; do ip link set $link addrgenmode none; ip link set $link up; done
"""


def require_namespaces() -> None:
    if subprocess.run([*NEW_HOST, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make namespaces")


class Host:
    """Starts with only loopback, which is up. A command runs there with `entrance` before it."""

    def __init__(self) -> None:
        require_namespaces()
        self.keeper = subprocess.Popen([*NEW_HOST, "sh", "-c", "echo ready; exec cat"],
                                       stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self.keeper.stdout.readline() == b"ready\n"
        self.entrance = ["nsenter", f"--target={self.keeper.pid}", "--user", "--net",
                         "--preserve-credentials"]
        self.shell("ip link set lo up")

    def shell(self, script: str) -> str:
        return launch.output([*self.entrance, "sh", "-ec", script])

    def close(self) -> None:
        self.keeper.communicate()
