"""Tests on the tensors that do not depend on any weight: data, positions, time steps and tables.

Each returns what it has measured, as a clause, or "" if no information is lost.
"""

import torch

# Fewer values may all be close to each other, or to zero, by chance.
_MIN_ELEMENTS = 8
# Rotary angles of up to 256 positions, computed in bfloat16 throughout, stay below this as a whole,
# and below the second limit in their fastest channel.
_WRONG_TENSOR = 0.15
_WRONG_CHANNEL = 0.5
# The error is this share of the spread where the spread is 1.5 units in the last place.
_SWALLOWED = 0.2
# Channels that stay near 1 are common and carry little, as the slow cosines of an encoding.
_LARGE_OFFSET = 1.5
# Of hundreds of features from a pretrained model, a few are large and nearly constant.
_MIN_SHARE_OF_CHANNELS = 0.02
_NEGLIGIBLE_CHANNEL = 1e-3  # of the tensor's magnitude, as the far tail of a radial basis is
_NOISE_AROUND_ZERO = 100  # an error so many times the true value only shows that this is zero
_MIN_COLLAPSED_SHARE = 0.1
_MIN_DIFFERING_SHARE = 0.25  # of comparisons. Rounding flips those near the threshold: below 1%.
# float32 values of this size are neighbours only if rounding has made them so.
_LARGE_IN_FLOAT32 = 1024
_MASK_MAGNITUDE = 1e30


def wrong_input(real: torch.Tensor, wide: torch.Tensor) -> str:
    """Judge a tensor that the model is about to be given, as a whole and channel by channel."""
    if real.numel() < _MIN_ELEMENTS:
        return ""
    error = real.double() - wide
    size, whole_error = _rms(wide), _rms(error)
    if _WRONG_TENSOR * size < whole_error < _NOISE_AROUND_ZERO * size:
        return f"values that the model is given are off by {float(whole_error / size):.0%}"
    if whole_error > _SWALLOWED * wide.std() and _is_varied(wide):
        return _swallowed(real, wide, "values")
    for axis in range(wide.dim()):
        if found := _wrong_channels(real, wide, error, axis):
            return found
    return ""


def _wrong_channels(real: torch.Tensor, wide: torch.Tensor, error: torch.Tensor, axis: int) -> str:
    channels = wide.shape[axis]
    if channels == 1 or wide.numel() < _MIN_ELEMENTS * channels:
        return ""
    others = [each for each in range(wide.dim()) if each != axis]
    errors = error.square().mean(others).sqrt()
    spreads, means = torch.std_mean(wide, others)
    sizes = torch.hypot(spreads, means)
    # Along the first axis lie samples, of which some may be flat by chance.
    needed = channels * (_MIN_SHARE_OF_CHANNELS if axis else 0.5)
    is_wrong = (errors > _WRONG_CHANNEL * sizes) & (errors < _NOISE_AROUND_ZERO * sizes)
    is_wrong &= sizes > _NEGLIGIBLE_CHANNEL * sizes.median()
    if is_wrong.sum() > needed:
        worst = float((errors / sizes)[is_wrong].max())
        return (
            f"{int(is_wrong.sum())} of an input's {channels} channels are off by up to {worst:.0%}"
        )
    is_swallowed = (errors > _SWALLOWED * spreads) & (spreads > 0) & (means.abs() > _LARGE_OFFSET)
    if is_swallowed.sum() > needed:
        index = int(is_swallowed.nonzero()[0])
        if _is_varied(wide.select(axis, index)):
            what = f"values at index {index} of axis {axis}"
            return _swallowed(real.select(axis, index), wide.select(axis, index), what)
    return ""


def _swallowed(real: torch.Tensor, wide: torch.Tensor, what: str) -> str:
    return (
        f"{len(wide.unique())} distinct {what}, which vary by {float(wide.std()):.3g} around "
        f"{float(wide.mean()):.6g}, fall on {len(real.unique())}"
    )


def collapsed_positions(real: torch.Tensor, wide: torch.Tensor) -> str:
    """Judge whole numbers that rise in equal steps along an axis. Each must stay its own."""
    if real.numel() < _MIN_ELEMENTS or not is_whole(wide):
        return ""
    for axis in range(wide.dim()):
        if wide.shape[axis] < _MIN_ELEMENTS:
            continue
        steps = wide.diff(dim=axis)
        step = steps.median()
        # Positions restart at the edges of packed documents.
        if step != 0 and _share(steps == step) > 1 - _MIN_COLLAPSED_SHARE:
            merged = _share((real.diff(dim=axis) == 0) & (steps != 0))
            if merged >= _MIN_COLLAPSED_SHARE:
                return (
                    f"{merged:.0%} of the positions from {int(wide.min())} to {int(wide.max())} "
                    "become equal to their neighbours"
                )
    return ""


def changed_decisions(real: torch.Tensor, wide: torch.Tensor, of_whole_numbers: bool) -> str:
    """Judge the integers or booleans that an op has made of rounded values.

    Whole numbers are ids or counts, for which any change is wrong.
    """
    differing = _share(real != wide)
    is_mask = real.dtype is torch.bool and real.numel() >= _MIN_ELEMENTS
    if (of_whole_numbers and differing) or (is_mask and differing > _MIN_DIFFERING_SHARE):
        made = "comparisons" if real.dtype is torch.bool else "integers"
        count = int((real != wide).sum())
        return f"{count} of {real.numel()} {made} that are computed from rounded values are wrong"
    return ""


def rounded_earlier(stored: torch.Tensor) -> str:
    """Judge a tensor from before the step, whose exact values are gone.

    A sequence that was too fine for its dtype is left as a staircase: each value is equal to the
    one before, or is the very next number that the dtype has.
    """
    if stored.numel() < _MIN_ELEMENTS or stored.itemsize not in (2, 4):
        return ""
    is_16_bit = stored.itemsize == 2
    large = 2 / torch.finfo(stored.dtype).eps if is_16_bit else _LARGE_IN_FLOAT32
    stored = stored.squeeze()
    is_table = is_16_bit and stored.dim() == 1 and _is_monotonic(stored)
    if not is_table and max(stored.max(), -stored.min()) < large:
        return ""
    magnitudes = stored.abs()
    counts = (magnitudes >= (torch.finfo(stored.dtype).tiny if is_table else large)) & (
        magnitudes < _MASK_MAGNITUDE
    )
    # Neighbouring floats of one sign have neighbouring bit patterns.
    ranks = magnitudes.contiguous().view(torch.int16 if is_16_bit else torch.int32)
    for axis in range(stored.dim()):
        length = stored.shape[axis] - 1
        steps = ranks.diff(dim=axis)[
            counts.narrow(axis, 0, length) & counts.narrow(axis, 1, length)
        ]
        if _is_staircase(steps, is_table):
            largest = float(magnitudes[counts].max())
            return (
                f"{_share(steps == 0):.0%} of the values of a sequence that reaches {largest:.6g} "
                "are equal to their neighbours, and the others differ in the last bit"
            )
    return ""


def _is_staircase(steps: torch.Tensor, is_table: bool) -> bool:
    """A table, such as a noise schedule, may be too fine in one part and coarse in another."""
    flat, least = int((steps == 0).sum()), int((steps.abs() == 1).sum())
    if least < _MIN_ELEMENTS / 2 or flat < _MIN_COLLAPSED_SHARE * len(steps):
        return False
    if is_table:
        return least >= _MIN_COLLAPSED_SHARE * (len(steps) - flat)
    # Noise around a level goes up and down, and may be all that the level ever had.
    is_one_way = max((steps == 1).sum(), (steps == -1).sum()) > (1 - _MIN_COLLAPSED_SHARE) * least
    return bool(is_one_way) and least > (len(steps) - flat) / 2


def is_whole(tensor: torch.Tensor) -> bool:
    """Whether all elements are whole numbers."""
    return torch.equal(tensor, tensor.round())


def _is_monotonic(table: torch.Tensor) -> bool:
    steps = table.diff()
    return bool((steps >= 0).all() or (steps <= 0).all())


def _is_varied(wide: torch.Tensor) -> bool:
    """Whether there are more distinct values than a few constants would give."""
    distinct = len(wide.unique())
    return distinct >= _MIN_ELEMENTS or (distinct > 2 and is_whole(wide))


def _rms(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.square().mean().sqrt()


def _share(condition: torch.Tensor) -> float:
    return int(condition.sum()) / max(condition.numel(), 1)
