"""Grades a tensor's NaN and Inf, and decides whether a call made them or only passed them on."""

import math
from enum import IntEnum
from typing import NamedTuple

import torch

from ranktrace._replay.watchers.records import NanOrigin, NanSource


class WorstValue(IntEnum):
    """The worst kind of value in a tensor, in order of severity."""

    FINITE = 0
    MASK = 1  # -inf, and no +inf or NaN
    INFINITE = 2
    NAN = 3


class NonFinite(NamedTuple):
    """A tensor that holds NaN or Inf."""

    severity: WorstValue
    origin: NanOrigin | None  # None if the value was there before any watched op


def severity_of(tensor: torch.Tensor) -> WorstValue:
    """Return the worst kind of value in a tensor."""
    if not tensor.is_floating_point() and not tensor.is_complex():
        return WorstValue.FINITE
    values = tensor.abs() if tensor.is_complex() else tensor
    if values.itemsize < 2:
        values = values.float()
    lowest, highest = torch.stack(torch.aminmax(values)).tolist()
    if math.isnan(lowest):
        return WorstValue.NAN
    if highest == math.inf:
        return WorstValue.INFINITE
    return WorstValue.MASK if lowest == -math.inf else WorstValue.FINITE


def likeliest_origin(tensors: list[NonFinite]) -> NanOrigin | None:
    """Return the origin of the most suspect tensor: not a mask, and spoilt the earliest."""

    def suspicion(tensor: NonFinite) -> tuple[bool, bool, int]:
        is_worse_than_mask = tensor.severity > WorstValue.MASK
        if tensor.origin is None:
            return is_worse_than_mask, is_worse_than_mask, 0
        return tensor.origin.how != NanSource.CONSTANT, is_worse_than_mask, -tensor.origin.order

    return max(tensors, key=suspicion).origin if tensors else None


def blame(
    bad_inputs: list[NonFinite], inherited: NanOrigin | None, output: WorstValue
) -> NanOrigin | NanSource:
    """Return `inherited` if a call's non-finite output comes from that, or else its own part."""
    worst_input = max((each.severity for each in bad_inputs), default=WorstValue.FINITE)
    if inherited:
        reads_mask = inherited.how == NanSource.CONSTANT
        makes_first_nan = output == WorstValue.NAN and worst_input != WorstValue.NAN
        if not (reads_mask and makes_first_nan):
            return inherited
    else:
        reads_mask = worst_input == WorstValue.MASK
    if reads_mask:
        return NanSource.COMPUTED if output == WorstValue.NAN else NanSource.CONSTANT
    return NanSource.EARLIER if bad_inputs else NanSource.COMPUTED
