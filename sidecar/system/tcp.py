"""Bytes moved by TCP connections, which a process's I/O counters leave out. The kernel is asked as `ss` asks it."""

import socket
import struct
import sys

_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_REQUEST_AND_DUMP = 0x301
_INET_DIAG_INFO = 2
_ALL_BUT_LISTENING_AND_TIME_WAIT = 0xFFF & ~(1 << 10 | 1 << 6)

_HEADER = struct.Struct("=IHHII")  # nlmsghdr
_REQUEST = struct.Struct("=BBBxI48x")  # inet_diag_req_v2
_CONNECTION = struct.Struct("=68xI")  # inet_diag_msg, of which we want the inode
_ATTRIBUTE = struct.Struct("=HH")
_COUNTERS = struct.Struct("=120xQQ")  # tcp_info up to bytes_acked and bytes_received


def tcp_bytes() -> dict[int, int]:
    """Bytes sent and received so far, by socket inode, in our network namespace. Empty if the kernel will not say."""
    found: dict[int, int] = {}
    if sys.platform != "linux":
        return found
    for family in (socket.AF_INET, socket.AF_INET6):
        try:
            found |= _dump(family)
        except (OSError, struct.error):
            continue
    return found


def _dump(family: int) -> dict[int, int]:
    request = _REQUEST.pack(family, socket.IPPROTO_TCP, 1 << (_INET_DIAG_INFO - 1), _ALL_BUT_LISTENING_AND_TIME_WAIT)
    header = _HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _REQUEST_AND_DUMP, 1, 0)
    found: dict[int, int] = {}
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(1)
        kernel.send(header + request)
        while True:
            for kind, body in _records(kernel.recv(1 << 16), _HEADER):
                if kind != _SOCK_DIAG_BY_FAMILY:
                    return found
                info = dict(_records(body[_CONNECTION.size :], _ATTRIBUTE)).get(_INET_DIAG_INFO, b"")
                if len(info) >= _COUNTERS.size:
                    found[_CONNECTION.unpack_from(body)[0]] = sum(_COUNTERS.unpack_from(info))


def _records(data: bytes, header: struct.Struct) -> list[tuple[int, bytes]]:
    """Netlink messages and their attributes are both a length, a type and a body, padded to four bytes."""
    records, offset = [], 0
    while offset + header.size <= len(data):
        length, kind, *_ = header.unpack_from(data, offset)
        records.append((kind, data[offset + header.size : offset + length]))
        offset += max(header.size, (length + 3) & ~3)
    return records
