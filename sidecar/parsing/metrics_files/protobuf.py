"""Just enough of the protocol buffer wire format to pick scalars out of a message."""

from collections.abc import Iterator

_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5
_WIDTHS = {_FIXED64: 8, _FIXED32: 4}
_MAX_VARINT_BYTES = 10


def varint(data: bytes, position: int) -> tuple[int, int]:
    """The number at `position`, and where it ends."""
    value = 0
    for index, byte in enumerate(data[position : position + _MAX_VARINT_BYTES]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise ValueError("unterminated varint")


def fields(message: bytes) -> Iterator[tuple[int, int, bytes]]:
    """Each field's number, then its value if it is a varint, or else its bytes. Raises ValueError for nonsense."""
    position, end = 0, len(message)
    while position < end:
        key = message[position]
        key, position = (key, position + 1) if key < 0x80 else varint(message, position)
        wire_type = key & 7
        if wire_type == _VARINT:
            value, position = varint(message, position)
            yield key >> 3, value, b""
            continue
        if wire_type != _SIZED:
            size = _WIDTHS.get(wire_type, end)
        elif position < end and message[position] < 0x80:
            size, position = message[position], position + 1
        else:
            size, position = varint(message, position)
        if position + size > end:
            raise ValueError("a field runs past the end of its message")
        yield key >> 3, 0, message[position : position + size]
        position += size
