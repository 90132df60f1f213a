"""What the kernel knows of connections: bytes moved, and who is at the other end. It is asked as `ss` asks it."""

import contextlib
import socket
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_REQUEST_ONE = 0x1
_REQUEST_AND_DUMP = 0x301
_INET_DIAG_INFO = 2
_ALL_BUT_LISTENING_AND_TIME_WAIT = 0xFFF & ~(1 << 10 | 1 << 6)

_HEADER = struct.Struct("=IHHII")  # nlmsghdr
_REQUEST = struct.Struct("=BBBxI48x")  # inet_diag_req_v2
_CONNECTION = struct.Struct("=68xI")  # inet_diag_msg, of which we want the inode
_ATTRIBUTE = struct.Struct("=HH")
_COUNTERS = struct.Struct("=120xQQ")  # tcp_info up to bytes_acked and bytes_received
_REQUEST_BY_ADDRESS = struct.Struct("!BB6xHH16s16s4x8s")  # inet_diag_req_v2 with its socket id
_NO_COOKIE = b"\xff" * 8
_OWNER = struct.Struct("=xB62xII")  # inet_diag_msg's state, uid and inode
_LISTENING = 10
_UNMAPPED_USER = 65534
_UNIX_REQUEST = struct.Struct("=B3xI4xI8x")  # unix_diag_req: the family, the states and what to show
_UNIX_SOCKET = struct.Struct("=4xI8x")  # unix_diag_msg, of which we want the inode
_ALL_STATES, _SHOW_PEER, _UNIX_DIAG_PEER = 0xFFF, 0x4, 2


def peer_user(connection: socket.socket) -> int | None:
    """The id of the user whose process holds the other end of a loopback connection. None if that is not certain."""
    if sys.platform != "linux":
        return None
    try:
        family, ours, theirs = connection.family, connection.getsockname(), connection.getpeername()
        addresses = (socket.inet_pton(family, end[0]) for end in (theirs, ours))
        request = _REQUEST_BY_ADDRESS.pack(family, socket.IPPROTO_TCP, theirs[1], ours[1], *addresses, _NO_COOKIE)
        with _ask(request, _REQUEST_ONE) as kernel:
            kind, body = _records(kernel.recv(1 << 16), _HEADER)[0]
        if kind != _SOCK_DIAG_BY_FAMILY:
            return None
        state, user, inode = _OWNER.unpack_from(body)
        # A socket that its process has closed has no inode, and is said to be root's. Failing a match, the kernel
        # offers a listener on that port. And in a user namespace, all users outside it have one id.
        if not inode or state == _LISTENING or (user == _UNMAPPED_USER and _in_user_namespace()):
            return None
        return int(user)
    except (OSError, struct.error):
        return None


def _in_user_namespace() -> bool:
    return Path("/proc/self/uid_map").read_text().split() != ["0", "0", str(2**32 - 1)]


def tcp_bytes() -> dict[int, int]:
    """Bytes sent and received so far, by socket inode, in our network namespace. Empty if the kernel will not say."""
    found: dict[int, int] = {}
    if sys.platform != "linux":
        return found
    for family in (socket.AF_INET, socket.AF_INET6):
        wanted = 1 << (_INET_DIAG_INFO - 1)
        request = _REQUEST.pack(family, socket.IPPROTO_TCP, wanted, _ALL_BUT_LISTENING_AND_TIME_WAIT)
        with contextlib.suppress(OSError, struct.error):
            for inode, attributes in _dump(request, _CONNECTION):
                if len(info := attributes.get(_INET_DIAG_INFO, b"")) >= _COUNTERS.size:
                    found[inode] = sum(_COUNTERS.unpack_from(info))
    return found


def unix_peers() -> dict[int, int]:
    """The inode at the other end of each connected Unix socket. Empty if the kernel will not say."""
    found: dict[int, int] = {}
    if sys.platform != "linux":
        return found
    with contextlib.suppress(OSError, struct.error):
        for inode, attributes in _dump(_UNIX_REQUEST.pack(socket.AF_UNIX, _ALL_STATES, _SHOW_PEER), _UNIX_SOCKET):
            if peer := attributes.get(_UNIX_DIAG_PEER):
                found[inode] = int.from_bytes(peer, sys.byteorder)
    return found


def _dump(request: bytes, message: struct.Struct) -> Iterator[tuple[int, dict[int, bytes]]]:
    """Each socket's inode and attributes."""
    with _ask(request, _REQUEST_AND_DUMP) as kernel:
        while True:
            for kind, body in _records(kernel.recv(1 << 16), _HEADER):
                if kind != _SOCK_DIAG_BY_FAMILY:
                    return
                yield message.unpack_from(body)[0], dict(_records(body[message.size :], _ATTRIBUTE))


@contextlib.contextmanager
def _ask(request: bytes, flags: int) -> Iterator[socket.socket]:
    """The socket on which the kernel answers the request."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(1)
        kernel.send(_HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, flags, 1, 0) + request)
        yield kernel


def _records(data: bytes, header: struct.Struct) -> list[tuple[int, bytes]]:
    """Netlink messages and their attributes are both a length, a type and a body, padded to four bytes."""
    records, offset = [], 0
    while offset + header.size <= len(data):
        length, kind, *_ = header.unpack_from(data, offset)
        records.append((kind, data[offset + header.size : offset + length]))
        offset += max(header.size, (length + 3) & ~3)
    return records
