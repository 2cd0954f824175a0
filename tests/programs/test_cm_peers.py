"""rdma_cm against crafted messages, for what another uroce never sends."""

import struct
from contextlib import closing
from ipaddress import IPv4Address
from pathlib import Path

import launch
from fabric import Fabric
from host import Host
from roce import UD, Op, Remote, deth

OURS, THEIRS = "127.0.0.2", "127.0.0.3"
PORT = 7471
TCP_SPACE = 0x0106
CM_QP = 1
CM_QKEY = 0x80010000
REQ, REP, RTU = 0x10, 0x13, 0x14
OWN_ID = 0x77

ECHOING_SERVER = r"""
    #include <rdma/rdma_cma.h>
    #include <stdio.h>
    int main(int argc, char **argv) {
        struct rdma_addrinfo hints = { .ai_flags = RAI_PASSIVE }, *info;
        struct ibv_qp_init_attr attr = { .cap = { 1, 1, 1, 1 } };
        struct rdma_cm_id *listener, *id;
        return rdma_getaddrinfo(argv[1], argv[2], &hints, &info) ||
               rdma_create_ep(&listener, info, NULL, &attr) || rdma_listen(listener, 1) ||
               puts("listening") < 0 || fflush(stdout) || rdma_get_request(listener, &id) ||
               rdma_accept(id, &id->event->param.conn);
    }"""


def send_mad(remote: Remote, kind: int, body: bytes) -> None:
    header = struct.pack(">4B12xH6x", 1, 7, 2, 3, kind)
    remote.send(UD | Op.SEND_ONLY, 0, deth(CM_QKEY, CM_QP) + (header + body).ljust(256, b"\0"),
                qp=CM_QP, wants_ack=False)


def take_mad(remote: Remote, kind: int) -> bytes:
    mad = remote.take().body[len(deth(0, 0)):]
    assert int.from_bytes(mad[16:18], "big") == kind
    return mad[24:]


def request(depth: int) -> bytes:
    theirs, ours = (IPv4Address(address).packed for address in (THEIRS, OURS))
    body = bytearray(232)
    struct.pack_into(">I4xQ", body, 0, OWN_ID, TCP_SPACE << 16 | PORT)
    struct.pack_into(">II", body, 32, Remote.QP << 8 | depth, depth)
    struct.pack_into(">BHBB", body, 47, 20 << 3, 0xffff, 3 << 4, 15 << 4)  # Timeout, MTU, retries.
    struct.pack_into(">10xH4s10xH4s", body, 56, 0xffff, theirs, 0xffff, ours)
    struct.pack_into(">xBH12x4s12x4s", body, 140, 4 << 4, PORT, theirs, ours)
    return bytes(body)


def test_server_may_echo_the_depths_of_a_deeper_device(fabric: Fabric, host: Host,
                                                       tmp_path: Path) -> None:
    source, program = tmp_path / "server.c", str(tmp_path / "server")
    source.write_text(ECHOING_SERVER)
    launch.output(["cc", str(source), "-o", program, "-lrdmacm"])
    command = [*host.as_user, *fabric.launcher("--address", OURS), program, OURS, str(PORT)]
    with launch.started(command) as server, closing(Remote(host, THEIRS, OURS)) as remote:
        remote.QP = CM_QP
        launch.wait_until(lambda: "listening" in server.output(), "the server listens")
        send_mad(remote, REQ, request(128))
        reply = take_mad(remote, REP)
        assert tuple(reply[24:26]) == (16, 16)
        send_mad(remote, RTU, struct.pack(">I4s", OWN_ID, reply[:4]))
        server.finish()
