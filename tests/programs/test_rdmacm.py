"""Debian's own rdma_cm programs: on one host, in a cluster on loopback, and between two hosts."""

import os
import signal
from collections.abc import Sequence

import pytest

import launch
import perftest
from fabric import Fabric, pass_behaviour_test
from host import LINKS, Host, TwoHosts, require_ipv6

SUITE = launch.TOOLS / "expect/rdmacm.txt"
SERVER = launch.SERVER_ADDRESS
LIMIT_S = 60

# The commands of the server and of the client, which the address of the server then follows.
PAIRS = {
    "rping": ("rping -V -C 20 -S 5000 -s", "rping -V -C 20 -S 5000 -c -a"),
    "rping with its own QP": ("rping -V -C 20 -q -s", "rping -V -C 20 -q -c -a"),
    "ucmatose": ("ucmatose -c 8", "ucmatose -c 8 -s"),
    "ucmatose migrating": ("ucmatose -m -t 32 -a 16", "ucmatose -m -t 32 -a 16 -s"),
    "udaddy": ("udaddy -c 4", "udaddy -c 4 -s"),
    "rdma_client": ("rdma_server", "rdma_client -s"),
    "rdma_xclient": ("rdma_xserver -c x", "rdma_xclient -c x -s"),
}
PERFTESTS = ["ib_send_lat", "ib_write_bw -q 4", "ib_read_bw", "ib_atomic_lat", "ib_send_lat -c UD"]


def attempt(command: Sequence[str]) -> tuple[int, str]:
    with launch.started(command) as job:
        return job.status(LIMIT_S), job.output()


def run_client(server: launch.Job, command: Sequence[str]) -> str:
    return launch.once_accepted(server, lambda: launch.output(command, LIMIT_S))


def run_pair(server_launcher: Sequence[str], client_launcher: Sequence[str],
             commands: tuple[str, str], address: str) -> str:
    with launch.started([*server_launcher, *commands[0].split()]) as server:
        text = run_client(server, [*client_launcher, *commands[1].split(), address])
        assert "mismatch" not in server.finish(LIMIT_S) + text
        return text


def on_both(fabric: Fabric, hosts: TwoHosts) -> tuple[list[str], list[str]]:
    server, client = ([*host.as_user, *fabric.launcher("--network")] for host in hosts.both)
    return server, client


def at(fabric: Fabric, host: Host, *addresses: str) -> list[str]:
    options = [word for address in addresses for word in ("--address", address)]
    return [*host.as_user, *fabric.launcher(*options)]


def run_perftest(server: Sequence[str], client: Sequence[str], test: str, address: str) -> None:
    command = f"{test} -R -F -n 20"
    assert len(perftest.parse(test, run_pair(server, client, (command, command), address))) == 1


def run_mckey(receiver_launcher: Sequence[str], sender_launcher: Sequence[str]) -> None:
    mckey = ["stdbuf", "-oL", "mckey", "-m", "239.1.2.3"]
    with launch.started([*receiver_launcher, *mckey]) as receiver:
        launch.wait_until(lambda: "joined dgid" in receiver.output(), "the receiver has joined")
        launch.output([*sender_launcher, *mckey, "-s"], LIMIT_S)
        assert "data transfers complete" in receiver.finish(LIMIT_S)


@pytest.mark.parametrize("name", PAIRS)
def test_on_one_host(fabric: Fabric, name: str, carrier: list[str]) -> None:
    launcher = fabric.launcher(*carrier)
    run_pair(launcher, launcher, PAIRS[name], "127.0.0.1")


@pytest.mark.parametrize("address", ["127.0.0.1", "::1", "10.1.1.1", "fd01::1", "fe80::1%first"])
def test_rping_over_each_address_of_a_host(fabric: Fabric, host: Host, address: str) -> None:
    host.shell(f"{LINKS} ip addr add 10.1.1.1/24 dev first")
    if ":" in address:
        require_ipv6()
        host.shell("for a in fd01::1 fe80::1; do ip addr add $a/64 dev first nodad; done")
    server, client = PAIRS["rping"]
    run_pair(at(fabric, host), at(fabric, host), (f"{server} -a {address}", client), address)
    assert not host.udp_ports()


def test_rping_needs_no_interface_at_all(fabric: Fabric, host: Host) -> None:
    host.shell("ip link set lo down")
    run_pair(at(fabric, host), at(fabric, host), PAIRS["rping"], "127.0.0.1")


@pytest.mark.parametrize("test", PERFTESTS)
def test_perftest_on_one_host(fabric: Fabric, test: str) -> None:
    run_perftest(fabric.launcher(), fabric.launcher(), test, "127.0.0.1")


def test_mckey_on_one_host(fabric: Fabric) -> None:
    run_mckey(fabric.launcher(), fabric.launcher())


def test_rdma_core_tests_of_rdma_cm_pass(fabric: Fabric, host: Host) -> None:
    host.shell(f"{LINKS} ip addr add 10.1.1.1/24 dev first")
    text = launch.output([*host.entrance, *fabric.launcher(), str(launch.TOOLS / "verbs-suite"),
                          "--expect", str(SUITE)], 10 * LIMIT_S)
    assert f"{len(SUITE.read_text().split())} passed, 0 failed, 0 skipped" in text


@pytest.mark.parametrize("name", ["rping", "ucmatose", "udaddy"])
def test_cluster_on_loopback(fabric: Fabric, host: Host, name: str) -> None:
    run_pair(at(fabric, host, "127.0.0.2"), at(fabric, host, "127.0.0.3"), PAIRS[name], "127.0.0.2")


@pytest.mark.parametrize("address", ["127.0.0.2", "127.0.0.3"])
def test_wildcard_listener_spans_its_devices(fabric: Fabric, host: Host, address: str) -> None:
    both = at(fabric, host, "127.0.0.2", "127.0.0.3")
    for client in at(fabric, host, "127.0.0.4"), both:
        run_pair(both, client, PAIRS["rping"], address)


def test_wildcard_listens_on_all_its_devices_or_none(fabric: Fabric, host: Host) -> None:
    pass_behaviour_test(at(fabric, host, "127.0.0.2", "127.0.0.3"), "cm_addresses",
                        "a_listen_that_fails_leaves_the_id_as_it_was")


def test_source_address_picks_the_device(fabric: Fabric, host: Host) -> None:
    both = at(fabric, host, "127.0.0.2", "127.0.0.3")
    server, client = PAIRS["rping"]
    run_pair(both, both, (server, client.replace("-c", "-I 127.0.0.3 -c")), "127.0.0.2")


@pytest.mark.parametrize("name", PAIRS)
def test_between_hosts(fabric: Fabric, hosts: TwoHosts, name: str) -> None:
    run_pair(*on_both(fabric, hosts), PAIRS[name], SERVER)


def test_rping_between_hosts_over_ipv6(fabric: Fabric, hosts: TwoHosts) -> None:
    require_ipv6()
    server, client = PAIRS["rping"]
    run_pair(*on_both(fabric, hosts), (f"{server} -a ::", client), "fd78::1")


@pytest.mark.parametrize("test", PERFTESTS)
def test_perftest_between_hosts(fabric: Fabric, hosts: TwoHosts, test: str) -> None:
    run_perftest(*on_both(fabric, hosts), test, SERVER)


def test_mckey_between_hosts(fabric: Fabric, hosts: TwoHosts) -> None:
    run_mckey(*on_both(fabric, hosts))


def test_connections_are_made_and_ended_despite_loss(fabric: Fabric, hosts: TwoHosts) -> None:
    hosts.lose(50)
    run_pair(*on_both(fabric, hosts), ("ucmatose -c 50 -C 2", "ucmatose -c 50 -C 2 -s"), SERVER)
    assert hosts.have_lost_packets()


def test_killed_peer_on_another_host_is_disconnected(fabric: Fabric, hosts: TwoHosts) -> None:
    server_launcher, client_launcher = on_both(fabric, hosts)
    with launch.started([*server_launcher, *"stdbuf -oL rping -d -s".split()]) as server:
        launch.wait_until(lambda: "rdma_listen" in server.output(), "the server listens")
        with launch.started([*client_launcher, "rping", "-c", "-a", SERVER]) as client:
            launch.wait_until(lambda: "server posted go ahead" in server.output(), "data flows")
            os.kill(client.process.pid, signal.SIGKILL)
            launch.wait_until(lambda: "DISCONNECT EVENT" in server.output(), "it is told", 1)


def test_remote_peer_without_the_network_is_explained(fabric: Fabric, hosts: TwoHosts) -> None:
    status, text = attempt([*at(fabric, hosts.client), "rping", "-c", "-a", SERVER])
    assert status and "ADDR_ERROR" in text and "--network" in text


def test_network_reaches_no_listener_that_did_not_ask(fabric: Fabric, hosts: TwoHosts) -> None:
    fabric.options = ["--network"]
    fabric.peer(outside=hosts.server.as_user)
    private = at(fabric, hosts.server)
    server, client = PAIRS["rping"]
    with launch.started([*private, "stdbuf", "-oL", *server.split(), "-d"]) as listener:
        launch.wait_until(lambda: "rdma_listen" in listener.output(), "the server listens")
        status, text = attempt([*on_both(fabric, hosts)[1], *client.split(), SERVER])
        assert status and launch.NOBODY_LISTENS.search(text)
        run_client(listener, [*private, *client.split(), SERVER])
        listener.finish(LIMIT_S)
