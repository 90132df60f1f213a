"""Finds a NaN among raw floating-point values."""

from typing import NamedTuple

SMALL_BYTES = 1 << 16


class FloatType(NamedTuple):
    width: int
    """In bytes."""
    largest: int
    """The bits of infinity, or of the largest number in a type that has no infinity. Anything above is NaN."""
    byte_order: str = "<"


FLOAT64 = FloatType(8, 0x7FF0 << 48)
FLOAT32 = FloatType(4, 0x7F80 << 16)
FLOAT16 = FloatType(2, 0x7C00)
BFLOAT16 = FloatType(2, 0x7F80)
FLOAT8_E4M3 = FloatType(1, 0x7E)
FLOAT8_E5M2 = FloatType(1, 0x7C)


def has_nan(data: memoryview, kind: FloatType) -> bool:
    """Compares the values as integers, which is as fast for the 16-bit types as for those that the CPU knows."""
    if len(data) <= SMALL_BYTES and not _has_huge_value(bytes(data), kind):
        return False  # so a sample of healthy weights is judged without the cost of importing NumPy
    import numpy

    count, sign = len(data) // kind.width, 1 << (8 * kind.width - 1)
    signed = numpy.frombuffer(data, f"{kind.byte_order}i{kind.width}", count)
    unsigned = numpy.frombuffer(data, f"{kind.byte_order}u{kind.width}", count)
    return int(signed.max(initial=0)) > kind.largest or int(unsigned.max(initial=0)) > sign | kind.largest


def _has_huge_value(data: bytes, kind: FloatType) -> bool:
    high_bytes = data[kind.width - 1 if kind.byte_order == "<" else 0 :: kind.width]
    lowest = kind.largest >> (8 * kind.width - 8)
    return any(byte in high_bytes or byte | 0x80 in high_bytes for byte in range(lowest, 0x80))
