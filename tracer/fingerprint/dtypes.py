"""Maps torch dtypes to the encodings in which fingerprints read their bytes."""

import functools
from typing import NamedTuple

import torch

from ranktrace._tracer.fingerprint.encodings import Encoding, encoding_of, is_complex


class ElementType(NamedTuple):
    encoding: Encoding
    parts: int  # numbers in an element: two if it is complex, one per byte if it is opaque


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    """Return the name that traces and capsules use for a dtype, such as "float32"."""
    return str(dtype).removeprefix("torch.")


@functools.cache
def element_of(dtype: torch.dtype) -> ElementType:
    name = dtype_name(dtype)
    encoding = encoding_of(name)
    if encoding is Encoding.OPAQUE:
        return ElementType(encoding, dtype.itemsize)
    return ElementType(encoding, 2 if is_complex(name) else 1)


def materialised(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor whose memory holds the bytes to hash.

    That is `tensor` itself, unless it is quantised or has a lazy conjugation or negation.
    """
    if tensor.is_quantized:
        return tensor.int_repr().contiguous().view(-1).view(torch.bits8)
    return tensor.resolve_conj().resolve_neg()
