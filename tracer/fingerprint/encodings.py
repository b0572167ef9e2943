"""How the bytes of each dtype are read as real numbers."""

import functools
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray


class Encoding(IntEnum):
    """Named after torch's dtypes. The numbers are those of kernel/kernel.h."""

    FLOAT32 = 0
    BFLOAT16 = 1
    FLOAT16 = 2
    FLOAT64 = 3
    INT16 = 4
    INT32 = 5
    INT64 = 6
    UINT16 = 7
    UINT32 = 8
    UINT64 = 9
    OPAQUE = 10  # packed, quantised or raw bits: hashed, but not read as numbers
    INT8 = 11
    UINT8 = 12
    BOOL = 13
    FLOAT8_E4M3FN = 14
    FLOAT8_E4M3FNUZ = 15
    FLOAT8_E5M2 = 16
    FLOAT8_E5M2FNUZ = 17
    FLOAT8_E8M0FNU = 18


_COMPLEX_PARTS = {
    "complex32": "float16",
    "bcomplex32": "bfloat16",
    "complex64": "float32",
    "complex128": "float64",
}


def encoding_of(dtype_name: str) -> Encoding:
    """The encoding of a dtype such as "float32"; for a complex dtype, that of its two parts."""
    name = _COMPLEX_PARTS.get(dtype_name, dtype_name)
    return Encoding.__members__.get(name.upper(), Encoding.OPAQUE)


def is_complex(dtype_name: str) -> bool:
    return dtype_name in _COMPLEX_PARTS


def decode(data: NDArray[np.uint8], encoding: Encoding) -> NDArray[np.float64]:
    """The numbers that the contiguous bytes `data` stand for."""
    if encoding >= Encoding.INT8:
        values: NDArray[np.float64] = byte_values()[encoding - Encoding.INT8][data]
        return values
    if encoding is Encoding.BFLOAT16:
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32).astype(np.float64)
    return data.view(encoding.name.lower()).astype(np.float64)


@functools.cache
def byte_values() -> NDArray[np.float64]:
    """For each one-byte encoding from INT8 on, the value of each of the 256 bytes."""
    byte = np.arange(256)
    tables = {
        Encoding.INT8: np.where(byte < 128, byte, byte - 256),
        Encoding.UINT8: byte,
        Encoding.BOOL: byte != 0,
        Encoding.FLOAT8_E4M3FN: _float8(3, bias=7, nonfinite=(byte & 0x7F) == 0x7F),
        Encoding.FLOAT8_E4M3FNUZ: _float8(3, bias=8, nonfinite=byte == 0x80),
        Encoding.FLOAT8_E5M2: _float8(2, bias=15, nonfinite=(byte & 0x7C) == 0x7C),
        Encoding.FLOAT8_E5M2FNUZ: _float8(2, bias=16, nonfinite=byte == 0x80),
        Encoding.FLOAT8_E8M0FNU: np.where(byte == 0xFF, np.nan, np.ldexp(1.0, byte - 127)),
    }
    return np.array([tables[encoding] for encoding in sorted(tables)], dtype=np.float64)


def _float8(fraction_bits: int, bias: int, nonfinite: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Infinities come out as NaN: a fingerprint does not tell them apart."""
    byte = np.arange(256)
    exponent, fraction = np.divmod(byte & 0x7F, 1 << fraction_bits)
    significand = (exponent > 0) + fraction / (1 << fraction_bits)
    magnitude = np.ldexp(significand, np.maximum(exponent, 1) - bias)
    return np.where(nonfinite, np.nan, np.where(byte < 128, magnitude, -magnitude))
