"""A process with the device, whose far end is played packet by packet.

To show that a packet got no answer, a test sends a later one and finds that answer first.
"""

from fabric import Fabric
from host import Host
from launch import wait_until
from peer import MIB, Opcode, QueuePair, Type, gid_low, pattern
from roce import MTU, UC, UD, Op, Remote, aeth, atomic_eth, deth, reth

OURS, THEIRS, STRANGER = "127.0.0.2", "127.0.0.3", "127.0.0.4"
QKEY = 0x11111111
LONG_TIMEOUT = 23  # 34 s, so that no test sees a retry that it did not cause.
RNR_TIMER = 12
DATA = pattern(1, 4 * MTU)
FULL = DATA[:MTU]
WORD = DATA[:8]


class Wire:
    """A process with the device, and a remote end for its QPs."""

    def __init__(self, fabric: Fabric, host: Host, *options: str) -> None:
        fabric.options = ["--address", OURS, *options]
        self.fabric = fabric
        self.host = host
        self.peer = fabric.peer(outside=host.as_user)
        self.remote = Remote(host, THEIRS, OURS)

    def connect(self, kind: Type = Type.RC, psn: int = 0x4321, timeout: int = LONG_TIMEOUT,
                rights: int | None = None, **options: int) -> tuple[QueuePair, Remote]:
        self.qp = QueuePair(self.peer, kind, 128, **({} if rights is None else {"rights": rights}))
        self.qp("connect", remote_qp=Remote.QP, grh=True, psn=psn, timeout=timeout,
                gid_low=gid_low(THEIRS), **options)
        self.remote.target_qp = self.qp.number
        self.remote.first_psn = psn
        return self.qp, self.remote

    def reth(self, length: int, offset: int = 0) -> bytes:
        return reth(self.peer.address + offset, self.peer.rkey, length)

    def atomic(self, operand: int, compare: int = 0, offset: int = 0) -> bytes:
        return atomic_eth(self.peer.address + offset, self.peer.rkey, operand, compare)

    def window(self) -> int:
        """The key of a type 2 window on all of the memory."""
        return self.qp("grant", bytes=MIB).rkey

    def holds(self, size: int, offset: int = 0) -> bool:
        """Whether the memory has the start of DATA."""
        return not self.peer("compare", seed=1, bytes=size, offset=offset).wrong

    def expect_alive(self, psn: int) -> None:
        """The responder expects this PSN, and has nothing else to say."""
        self.remote.send(Op.WRITE_ONLY, psn, reth(0, 0, 0))
        self.remote.expect_answer(psn)

    def expect_drops(self, **counts: int) -> None:
        def drops() -> dict[str, int]:
            return self.fabric.drops(self.host.entrance, "--address", OURS)

        wait_until(lambda: sum(drops().values()) >= sum(counts.values()), "all are counted")
        assert drops() == counts

    def close(self) -> None:
        self.remote.close()


def post(qp: QueuePair, opcode: Opcode, size: int, count: int = 1, **options: int) -> None:
    qp("post", opcode=opcode, bytes=size, count=count, remote=0x1000, rkey=0x77, **options)


def wrong_key(wire: Wire) -> bytes:
    return reth(wire.peer.address, wire.peer.rkey ^ 1, 8)


def bad_packets(wire: Wire) -> list[tuple[str, bytes]]:
    """Each with its reason. Afterwards the remote end is connected to an RC QP."""
    datagrams, remote = wire.connect(Type.UD)
    in_init = QueuePair(wire.peer)
    qp, _ = wire.connect()
    write = wire.reth(8) + WORD
    good = remote.build(Op.WRITE_ONLY, 0, write)
    return [
        ("truncated", b""),
        ("truncated", good[:15]),
        ("truncated", remote.seal(good[:20])),
        ("truncated", remote.build(Op.SEND_ONLY_INVALIDATE, 0)),
        ("oversized", remote.build(Op.WRITE_ONLY, 0, write + bytes(5000))),
        ("bad_icrc", good[:-1] + bytes([good[-1] ^ 1])),
        ("bad_version", remote.build(Op.WRITE_ONLY, 0, write, flags=1)),
        ("bad_pkey", remote.build(Op.WRITE_ONLY, 0, write, pkey=0x8001)),
        ("unknown_qp", remote.build(Op.WRITE_ONLY, 0, write, qp=0)),
        ("unknown_qp", remote.build(Op.WRITE_ONLY, 0, write, qp=qp.number ^ 0x800)),
        ("unknown_qp", remote.build(Op.WRITE_ONLY, 0, write, qp=qp.number ^ 0x400000)),
        ("wrong_transport", remote.build(UC | Op.WRITE_ONLY, 0, write)),
        ("wrong_state", remote.build(Op.WRITE_ONLY, 0, write, qp=in_init.number)),
        ("stray_response", remote.build(Op.ACK, 0, aeth())),
        ("bad_qkey", remote.build(UD | Op.SEND_ONLY, 0, deth(QKEY + 1, 1), qp=datagrams.number)),
        ("no_receive", remote.build(UD | Op.SEND_ONLY, 0, deth(QKEY, 1), qp=datagrams.number)),
    ]
