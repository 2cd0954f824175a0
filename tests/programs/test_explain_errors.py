"""--explain on error completions and events, the same texts in `uroce ls`, and --no-timeouts."""

import json
import os
import re
import signal
from collections.abc import Callable
from contextlib import closing

import pytest

from explained import Explanations, site_of
from fabric import Fabric
from host import Host
from launch import BUILD, output, wait_until
from peer import (KIB, MIB, SHORT_TIMEOUT, Event, Opcode, Peer, QueuePair, State, Status, Type,
                  check_transfer, connect)
from roce import Op, Syndrome, aeth
from wire import THEIRS, WORD, Wire

POST, RECEIVE = site_of("ibv_post_send"), site_of("ibv_post_recv")
REMOTE_READ = 4
MTU_512 = 2


@pytest.fixture
def peers(fabric: Fabric, carrier: list[str], said: Explanations) -> tuple[Peer, Peer]:
    fabric.options = ["--explain", *carrier]
    return fabric.peer(), fabric.peer()


def named(qp: QueuePair) -> str:
    return f"QP {qp.number:#x} (pid {qp.peer.pid})"


def join(qp: QueuePair, remote: QueuePair, **options: int) -> None:
    """Unless @options say otherwise, with a timeout that a live peer on a busy machine meets."""
    qp.remote = remote
    qp("connect", **{"remote_qp": remote.number, "lid": 1, "timeout": 16} | options)


def pair(peers: tuple[Peer, Peer], **options: int) -> tuple[QueuePair, QueuePair]:
    """@options are for the second."""
    qp, remote = QueuePair(peers[0]), QueuePair(peers[1])
    join(qp, remote, rnr_retries=0)
    join(remote, qp, **options)
    return qp, remote


def last_errors(fabric: Fabric) -> dict[int, str | None]:
    listing = json.loads(output([str(fabric.uroce), "ls", "--json", "--fabric", fabric.name]))
    return {qp["number"]: qp["last_error"] for process in listing["processes"]
            for device in process["devices"] for qp in device["qps"]}


def overrun(qp: QueuePair) -> tuple[str, str]:
    """Makes a WRITE fail, and returns what each side must say."""
    target = qp.remote.peer
    qp("post", opcode=Opcode.WRITE, bytes=4096, count=1, **qp.remote_memory(MIB - 4080))
    assert qp.statuses() == [Status.REM_ACCESS_ERR]
    target.await_event(Event.QP_ACCESS_ERR)
    cause = (f"key {target.rkey:#x} (pid {target.pid}) covers {target.address:#x}.."
             f"{target.address + MIB:#x}; the request ends 16 bytes past it")
    return (f"WRITE of 4096 bytes on QP {qp.number:#x} failed, REM_ACCESS_ERR: {cause}",
            f"QP {qp.remote.number:#x} got the event QP_ACCESS_ERR: it refused a WRITE of 4096 "
            f"bytes from QP {qp.number:#x}: {cause}")


def test_both_sides_print_one_line_with_the_facts(peers: tuple[Peer, Peer],
                                                  said: Explanations) -> None:
    requesters, targets = overrun(pair(peers)[0])
    assert said.failures(peers[0]) == [(POST, requesters)]
    assert said.failures(peers[1]) == [("", targets)]


def test_without_the_option_only_ls_tells(fabric: Fabric, carrier: list[str],
                                          said: Explanations) -> None:
    fabric.options = carrier
    peers = fabric.peer(), fabric.peer()
    (qp, remote), (sound, other) = pair(peers), pair(peers)
    requesters, targets = overrun(qp)
    assert last_errors(fabric) == {qp.number: requesters, remote.number: targets,
                                   sound.number: None, other.number: None}
    assert f"  {requesters}\n" in output([str(fabric.uroce), "ls", "--fabric", fabric.name])
    assert said.text() == ""


def test_a_correct_program_hears_of_no_failure(peers: tuple[Peer, Peer],
                                               said: Explanations) -> None:
    qp, _ = connect(*peers)
    for opcode in Opcode.SEND, Opcode.WRITE, Opcode.READ:
        check_transfer(qp, opcode, 20 * KIB, 4)
    assert said.failures(peers[0]) + said.failures(peers[1]) == []


def test_a_peer_at_another_address_of_this_machine_is_seen_too(fabric: Fabric, host: Host,
                                                               said: Explanations) -> None:
    peers = []
    for address in "127.0.0.2", "127.0.0.3":
        fabric.options = ["--explain", "--address", address]
        peers.append(fabric.peer(outside=host.as_user))
    qp, remote = connect(*peers, gid_index=0)
    requesters, _ = overrun(qp)
    unready, asker = QueuePair(peers[1]), QueuePair(peers[0])
    asker.connect(unready, gid_index=0, timeout=SHORT_TIMEOUT)
    asker.post(Opcode.SEND, 8)
    assert asker.statuses() == [Status.RETRY_EXC_ERR]
    assert [sentence for _, sentence in said.failures(peers[0])] == [
        requesters, f"SEND of 8 bytes on QP {asker.number:#x} failed, RETRY_EXC_ERR: peer not "
        f"ready: {named(unready)} at 127.0.0.3 is in INIT, not yet in RTR"]


# Each of these makes one request fail, and returns its QP, the status and the cause.

Failure = tuple[QueuePair, Status, str]


def bad_lkey(peers: tuple[Peer, Peer]) -> Failure:
    qp, _ = pair(peers)
    qp("post", opcode=Opcode.SEND, bytes=8, count=1, spoils_lkey=True)
    return qp, Status.LOC_PROT_ERR, (f"in sg_list[0], key {~qp.peer.rkey % 2**32:#x} "
                                     f"(pid {qp.peer.pid}) does not exist")


def unmapped(qp: QueuePair, peer: Peer, size: int) -> str:
    qp.complete(Opcode.WRITE, size)  # Or what that maps might fill the hole.
    peer("unmap")
    return (f"key {peer.rkey:#x} (pid {peer.pid}) allows it, but the memory at {peer.address:#x}.."
            f"{peer.address + size:#x} is not all mapped with the protection that it needs any "
            "longer")


def unmapped_source(peers: tuple[Peer, Peer]) -> Failure:
    qp, _ = pair(peers)
    cause = unmapped(qp, qp.peer, 8 * KIB)
    qp.post(Opcode.WRITE, 8 * KIB)
    return qp, Status.LOC_PROT_ERR, f"in sg_list[0], {cause}"


def unmapped_target(peers: tuple[Peer, Peer]) -> Failure:
    qp, remote = pair(peers)
    cause = unmapped(qp, remote.peer, 8 * KIB)
    qp.post(Opcode.READ, 8 * KIB)
    return qp, Status.REM_ACCESS_ERR, cause


def long_datagram(peers: tuple[Peer, Peer]) -> Failure:
    qp, _ = connect(*peers, Type.UD)
    qp("post", opcode=Opcode.SEND, bytes=5000, count=1)
    return qp, Status.LOC_LEN_ERR, "a datagram must fit the port's MTU of"


def deregistered(peers: tuple[Peer, Peer]) -> Failure:
    qp, remote = pair(peers)
    remote.peer("deregister")
    qp.post(Opcode.READ, 8)
    return qp, Status.REM_ACCESS_ERR, (f"key {remote.peer.rkey:#x} (pid {remote.peer.pid}) has "
                                       "been deregistered")


def key_without_the_right(peers: tuple[Peer, Peer]) -> Failure:
    qp, remote = pair(peers)
    remote.peer.rkey = remote.peer("register_again", rights=REMOTE_READ).rkey
    qp.post(Opcode.WRITE, 8)
    return qp, Status.REM_ACCESS_ERR, (f"key {remote.peer.rkey:#x} (pid {remote.peer.pid}) lacks "
                                       "IBV_ACCESS_REMOTE_WRITE")


def qp_without_the_right(peers: tuple[Peer, Peer]) -> Failure:
    qp, remote = QueuePair(peers[0]), QueuePair(peers[1], rights=REMOTE_READ)
    join(qp, remote)
    join(remote, qp)
    qp.post(Opcode.WRITE, 8)
    return qp, Status.REM_INV_REQ_ERR, (f"{named(remote)} lacks IBV_ACCESS_REMOTE_WRITE in its "
                                        "qp_access_flags")


def no_room_for_reads(peers: tuple[Peer, Peer]) -> Failure:
    qp, remote = pair(peers, reads=0)
    qp.post(Opcode.READ, 8)
    return qp, Status.REM_INV_REQ_ERR, f"{named(remote)} has max_dest_rd_atomic 0"


def other_mtu_for_a_write(peers: tuple[Peer, Peer]) -> Failure:
    qp, remote = pair(peers, mtu=MTU_512)
    qp.post(Opcode.WRITE, 4 * KIB)
    return qp, Status.REM_INV_REQ_ERR, f"{named(remote)} has a path MTU of 512 bytes, and "


def other_mtu_for_a_read(peers: tuple[Peer, Peer]) -> Failure:
    qp, remote = pair(peers, mtu=MTU_512)
    qp.post(Opcode.READ, 4 * KIB)
    return qp, Status.LOC_LEN_ERR, (f"{named(remote)} has a path MTU of 512 bytes, and the "
                                    "requester one of 1024: they must be equal")


def no_receive(peers: tuple[Peer, Peer]) -> Failure:
    qp, remote = pair(peers)
    qp.post(Opcode.SEND, 8)
    return qp, Status.RNR_RETRY_EXC_ERR, (f"{named(remote)} had no receive posted, and rnr_retry "
                                          "is 0")


def unanswered(qp: QueuePair, remote: QueuePair, cause: str, **options: int) -> Failure:
    join(qp, remote, timeout=SHORT_TIMEOUT, retries=1, **options)
    qp.post(Opcode.WRITE, 8)
    return qp, Status.RETRY_EXC_ERR, cause


def waiting_pair(peers: tuple[Peer, Peer], **options: int) -> tuple[QueuePair, QueuePair]:
    """Only the second is connected."""
    qp, remote = QueuePair(peers[0]), QueuePair(peers[1])
    join(remote, qp, **options)
    return qp, remote


def number_of_no_process(peers: tuple[Peer, Peer]) -> Failure:
    return unanswered(*waiting_pair(peers), "wrong QP number: QP 0x123 is not one of any process",
                      remote_qp=0x123)


def number_of_no_qp(peers: tuple[Peer, Peer]) -> Failure:
    qp, remote = waiting_pair(peers)
    return unanswered(qp, remote, (
        f"wrong QP number: QP {remote.number + 1:#x} has been destroyed by pid {remote.peer.pid}, "
        f"or was never made; it is QP {remote.number:#x} of pid {remote.peer.pid} that is "
        "connected to this one"), remote_qp=remote.number + 1)


def number_of_anothers_peer(peers: tuple[Peer, Peer]) -> Failure:
    other, remote = waiting_pair(peers, psn=77)
    return unanswered(QueuePair(peers[0]), remote, (
        f"wrong QP number: {named(remote)} is connected to QP {other.number:#x}, not to this one"),
        psn=99)


def wrong_psn(peers: tuple[Peer, Peer]) -> Failure:
    qp, remote = waiting_pair(peers, psn=0x100)
    return unanswered(qp, remote, (f"wrong PSN: this request has 0x200, from sq_psn, but "
                                   f"{named(remote)} expects 0x100, from rq_psn"), psn=0x200)


def peer_in_reset(peers: tuple[Peer, Peer]) -> Failure:
    remote = QueuePair(peers[1], in_reset=True)
    return unanswered(QueuePair(peers[0]), remote,
                      f"peer not ready: {named(remote)} is in RESET, not yet in RTR")


def peer_in_init(peers: tuple[Peer, Peer]) -> Failure:
    remote = QueuePair(peers[1])
    return unanswered(QueuePair(peers[0]), remote,
                      f"peer not ready: {named(remote)} is in INIT, not yet in RTR")


def failed_peer(peers: tuple[Peer, Peer]) -> Failure:
    qp, remote = waiting_pair(peers)
    remote("post", opcode=Opcode.SEND, bytes=8, count=1, spoils_lkey=True)
    assert remote.statuses() == [Status.LOC_PROT_ERR]
    return unanswered(qp, remote, (f"failed peer: {named(remote)} is in ERR; its last error: SEND "
                                   f"of 8 bytes on QP {remote.number:#x} failed, LOC_PROT_ERR: "))


def dead_peer(peers: tuple[Peer, Peer]) -> Failure:
    qp, remote = waiting_pair(peers)
    remote.peer.kill()
    return unanswered(qp, remote, (f"dead peer: QP {remote.number:#x} was of pid "
                                   f"{remote.peer.pid}, which has ended or closed the device"))


@pytest.mark.parametrize("provoke", [
    bad_lkey, unmapped_source, unmapped_target, long_datagram, deregistered, key_without_the_right,
    qp_without_the_right, no_room_for_reads, other_mtu_for_a_write, other_mtu_for_a_read,
    no_receive, number_of_no_process, number_of_no_qp, number_of_anothers_peer, wrong_psn,
    peer_in_reset, peer_in_init, failed_peer, dead_peer])
def test_a_failed_request_is_told_its_cause(peers: tuple[Peer, Peer], said: Explanations,
                                            provoke: Callable[..., Failure]) -> None:
    qp, status, cause = provoke(peers)
    assert qp.statuses() == [status]
    [(site, sentence)] = said.failures(qp.peer)
    assert site == POST
    assert re.match(rf"[A-Z]+ of \d+ bytes on QP {qp.number:#x} failed, {status.name}: "
                    + re.escape(cause), sentence), sentence


def test_an_injected_status_says_so(fabric: Fabric, carrier: list[str], said: Explanations) -> None:
    fabric.options = ["--explain", "--fault", "wr 1 RETRY_EXC_ERR", *carrier]
    qp, _ = pair((fabric.peer(), fabric.peer()))
    qp.post(Opcode.WRITE, 8)
    assert qp.statuses() == [Status.RETRY_EXC_ERR]
    assert said.failures(qp.peer)[-1] == (POST, f"WRITE of 8 bytes on QP {qp.number:#x} failed, "
                                          "RETRY_EXC_ERR: --fault asked for it")


def test_a_wrong_gid_is_named(fabric: Fabric, host: Host, carrier: list[str],
                              said: Explanations) -> None:
    output([*host.entrance, "ip", "address", "add", "10.9.0.1/32", "dev", "lo"])
    fabric.options = ["--explain", *carrier]
    peers = fabric.peer(outside=host.as_user), fabric.peer(outside=host.as_user)
    main, loopback = (vars(peers[0]("gid", index=index)) for index in (0, 4))
    qp, remote = waiting_pair(peers, grh=True, gid_low=main["gid_low"])
    unanswered(qp, remote, "", grh=True, gid_low=loopback["gid_low"])
    assert qp.statuses() == [Status.RETRY_EXC_ERR]
    assert said.failures(qp.peer)[0][1].endswith(
        f"wrong GID: the packets go from 10.9.0.1 to 127.0.0.1, but {named(remote)} expects them "
        "from 10.9.0.1 to 10.9.0.1")


def test_a_gid_that_leads_away_from_a_local_peer_is_named(fabric: Fabric, host: Host,
                                                          said: Explanations) -> None:
    with closing(Wire(fabric, host, "--explain")) as wire:
        qp, remote = waiting_pair((wire.peer, wire.peer))
        unanswered(qp, remote, "", grh=True, gid_low=0xffff7f000003)
        assert qp.statuses() == [Status.RETRY_EXC_ERR]
        assert said.failures(wire.peer)[0][1].endswith(
            f"wrong GID: the packets go to {THEIRS}, but {named(remote)} is on this device")


def test_a_stopped_peer_on_the_wire_is_named(fabric: Fabric, said: Explanations) -> None:
    fabric.options = ["--explain", "--wire"]
    qp, remote = waiting_pair((fabric.peer(), fabric.peer()))
    remote.peer.stop()
    unanswered(qp, remote, "")
    assert qp.statuses() == [Status.RETRY_EXC_ERR]
    assert f"stopped peer: {named(remote)} cannot answer" in said.failures(qp.peer)[0][1]


def test_a_stopped_agent_does_not_keep_a_request_from_failing(fabric: Fabric,
                                                              said: Explanations) -> None:
    fabric.options = ["--explain"]
    qp, remote = QueuePair(peer := fabric.peer()), QueuePair(peer)
    with fabric.agent_stopped():
        unanswered(qp, remote, "")
        assert qp.statuses() == [Status.RETRY_EXC_ERR]
    assert "did not answer, and cannot be seen from here" in said.failures(peer)[0][1]


@pytest.mark.parametrize("opcode, answer, status, cause", [
    (Opcode.WRITE, None, Status.RETRY_EXC_ERR, "{} did not answer, and cannot be seen from here"),
    (Opcode.WRITE, (Op.ACK, aeth(Syndrome.ACCESS)), Status.REM_ACCESS_ERR,
     "{} refused key 0x77 for 0x1000..0x1008; --explain there tells why"),
    (Opcode.SEND, (Op.ACK, aeth(Syndrome.INVALID)), Status.REM_INV_REQ_ERR,
     "{} found the request invalid"),
    (Opcode.SEND, (Op.ACK, aeth(Syndrome.OPERATION)), Status.REM_OP_ERR,
     "{} could not carry it out"),
    (Opcode.READ, (Op.RESPONSE_ONLY, aeth() + WORD[:4]), Status.LOC_LEN_ERR,
     "{} answered with a packet of the wrong length"),
    (Opcode.SEND, (Op.RESPONSE_ONLY, aeth() + WORD), Status.BAD_RESP_ERR,
     "the peer answered it with a packet that belongs to another kind of request"),
], ids=lambda value: value.name if isinstance(value, Status) else "")
def test_of_another_host_it_tells_what_the_packets_show(
        fabric: Fabric, host: Host, said: Explanations, opcode: Opcode,
        answer: tuple[Op, bytes] | None, status: Status, cause: str) -> None:
    with closing(Wire(fabric, host, "--explain")) as wire:
        qp, remote = wire.connect(**{} if answer else {"timeout": SHORT_TIMEOUT, "retries": 0})
        qp("post", opcode=opcode, bytes=8, count=1, remote=0x1000, rkey=0x77)
        if answer:
            remote.take_request(0)
            remote.send(answer[0], 0, answer[1])
        assert qp.statuses() == [status]
        assert (f"{status.name}: " + cause.format(f"QP {remote.QP:#x} at {THEIRS}")
                in said.failures(wire.peer)[0][1])


def test_a_failed_receive_points_at_its_post_and_flushes_share_a_line(peers: tuple[Peer, Peer],
                                                                      said: Explanations) -> None:
    qp, remote = pair(peers)
    remote("receive", bytes=100, count=4)
    qp.post(Opcode.SEND, 101, 3)
    assert qp.statuses(3) == [Status.REM_INV_REQ_ERR, Status.WR_FLUSH_ERR, Status.WR_FLUSH_ERR]
    assert [remote.peer("poll", receives=True).status for _ in range(4)] == [
        Status.LOC_LEN_ERR, *3 * [Status.WR_FLUSH_ERR]]
    cause = f"{named(remote)} has a receive of 100 bytes, which is too small for the message"
    assert said.failures(qp.peer) == [
        (POST, f"SEND of 101 bytes on QP {qp.number:#x} failed, REM_INV_REQ_ERR: {cause}"),
        (POST, f"2 requests on QP {qp.number:#x} were flushed, WR_FLUSH_ERR: the QP is in ERR, "
         "because one of its requests failed")]
    assert said.failures(remote.peer) == [
        (RECEIVE, f"receive on QP {remote.number:#x} failed, LOC_LEN_ERR: it refused a SEND from "
         f"QP {qp.number:#x}: {cause}"),
        (RECEIVE, f"3 receives on QP {remote.number:#x} were flushed, WR_FLUSH_ERR: the QP is in "
         "ERR, because it refused a request")]


def test_a_flush_that_the_program_asked_for_is_no_last_error(
        fabric: Fabric, peers: tuple[Peer, Peer], said: Explanations) -> None:
    qp, _ = pair(peers)
    qp("receive", bytes=8, count=1)
    qp("fail_qp")
    assert said.of(qp.peer) == [(RECEIVE, f"1 receive on QP {qp.number:#x} was flushed, "
                                 "WR_FLUSH_ERR: the QP is in ERR, because ibv_modify_qp put it "
                                 "there")]
    assert last_errors(fabric)[qp.number] is None


def test_an_overflow_and_the_loss_of_the_device_are_told(fabric: Fabric, carrier: list[str],
                                                         said: Explanations) -> None:
    fabric.options = ["--explain", *carrier]
    sender, receiver = fabric.peer(), fabric.spawn()
    receiver("open", entries=63)
    qp, remote = pair((sender, receiver.register()))
    remote("receive", bytes=8, count=64)
    qp.post(Opcode.SEND, 8, 64)
    receiver.await_event(Event.QP_FATAL)
    os.kill(fabric.agent(), signal.SIGKILL)
    receiver.await_event(Event.DEVICE_FATAL)
    assert [line for _, line in said.failures(receiver) if "flushed" not in line] == [
        f"CQ {receiver('handles').receive_cq} of 63 entries got the event CQ_ERR: a completion "
        "came while it was full; poll it sooner, or make it larger",
        f"QP {remote.number:#x} got the event QP_FATAL: a CQ of it has failed",
        "device uroce0 got the event DEVICE_FATAL: its agent has ended"]


KEY = r"key \w+ \(pid \d+\)"


@pytest.mark.parametrize("suite, sentences", [
    ("windows", [
        rf"BIND_MW on QP \w+ failed, MW_BIND_ERR: the region's {KEY} lacks IBV_ACCESS_MW_BIND",
        r"MW_BIND_ERR: the window is of type 2 and still bound",
        rf"LOCAL_INV on QP \w+ failed, MW_BIND_ERR: {KEY} is a window of type 1, which cannot",
        rf"REM_ACCESS_ERR: {KEY} is a window that was bound through QP \w+, not QP \w+",
        rf"receive on QP \w+ failed, LOC_ACCESS_ERR: it refused a SEND from QP \w+: {KEY} is a "
        "region's, which cannot be invalidated"]),
    ("mkeys", [
        rf"MKEY_CONFIGURE on QP \w+ failed, MW_BIND_ERR: in entry \d+ of the layout, {KEY} covers",
        rf"REM_ACCESS_ERR: {KEY} is an indirect key that is not configured"]),
    ("rc_errors", [
        rf"REM_OP_ERR: QP \w+ \(pid \d+\) has a bad receive: {KEY} lacks IBV_ACCESS_LOCAL_WRITE",
        rf"receive on QP \w+ failed, LOC_PROT_ERR: .* {KEY} belongs to PD \d+, but the queue to",
        r"got the event QP_REQ_ERR: it refused a READ of \d+ bytes from QP \w+: .* lacks "
        "IBV_ACCESS_REMOTE_READ in its qp_access_flags",
        r"REM_INV_REQ_ERR: .* takes atomics only at multiples of 8"]),
    ("dc_control", [
        r"REM_ACCESS_ERR: QP \w+ \(pid \d+\) has the DC key \w+, and the request \w+",
        r"got the event DCT_KEY_VIOLATION: a request came with the wrong DC key",
        r"RETRY_EXC_ERR: QP \w+ \(pid \d+\) is a DC target that is being drained"]),
    ("wqe_signatures", [
        r"on QP \w+ failed, LOC_QP_OP_ERR: it was overwritten after its post",
        r"receive on QP \w+ failed, LOC_QP_OP_ERR: .* its WQE signature is wrong"]),
    ("xrc", [
        r"REM_INV_REQ_ERR: there is no XRC SRQ \w+",
        r"REM_INV_REQ_ERR: XRC SRQ \w+ \(pid \d+\) is in domain \d+, but QP \w+ in domain \d+",
        r"receive on SRQ \w+ failed, LOC_LEN_ERR: it refused a SEND"]),
], ids=lambda value: value if isinstance(value, str) else "")
def test_failures_of_keys_and_shared_targets(fabric: Fabric, carrier: list[str], suite: str,
                                             sentences: list[str]) -> None:
    """The behaviour tests provoke them, and check the statuses."""
    text = output([*fabric.launcher("--explain", *carrier),
                   str(BUILD / f"tests/behaviour/test_{suite}")], 300)
    assert [pattern for pattern in sentences if not re.search(pattern, text)] == []


# --no-timeouts

@pytest.fixture
def patient(fabric: Fabric, carrier: list[str], said: Explanations) -> tuple[Peer, Peer]:
    fabric.options = ["--explain", "--no-timeouts", *carrier]
    return fabric.peer(), fabric.peer()


def await_waiting(said: Explanations, qp: QueuePair, status: Status) -> None:
    said.await_line(qp.peer, rf"\w+ of 8 bytes on QP {qp.number:#x} is waiting, where without "
                    rf"--no-timeouts it would fail with {status.name}: .*")
    assert qp.peer.errno("poll", at_once=True) and qp("query_qp").state == State.RTS


def test_a_peer_that_is_stopped_before_rtr_is_waited_for(patient: tuple[Peer, Peer],
                                                         said: Explanations) -> None:
    qp, remote = QueuePair(patient[0]), QueuePair(patient[1])
    remote.peer.stop()
    unanswered(qp, remote, "")
    await_waiting(said, qp, Status.RETRY_EXC_ERR)
    remote.peer.resume()
    join(remote, qp)
    assert qp.statuses() == [Status.SUCCESS]
    assert len(said.failures(qp.peer)) == 1


def test_a_late_receive_is_waited_for(patient: tuple[Peer, Peer], said: Explanations) -> None:
    qp, status, _ = no_receive(patient)
    await_waiting(said, qp, status)
    qp.remote("receive", bytes=8, count=1)
    assert qp.statuses() == [Status.SUCCESS]


def test_a_peer_that_dies_is_no_longer_waited_for(patient: tuple[Peer, Peer],
                                                  said: Explanations) -> None:
    qp, status, _ = peer_in_init(patient)
    await_waiting(said, qp, status)
    qp.remote.peer.kill()
    assert qp.statuses() == [Status.RETRY_EXC_ERR]
    wait_until(lambda: "RETRY_EXC_ERR: dead peer" in said.text(), "the death is told")
