"""The table of tolerances: for each kind of comparison, the distance that counts as rounding.

All distances are relative (see `distance.py`). The values differ because the questions do. A
replay runs the same kernels again, whereas a capsule may run on another device, and another layout
adds up the same numbers in another order in every step.
"""

from typing import NamedTuple

# --- What fingerprints can resolve ---

# Sketches and norms are rounded themselves, so a smaller distance may be no difference at all.
SKETCH_RESOLUTION = 4e-6

# The significant bits of each floating-point format. A GPU may use TF32 inside float32 products.
SIGNIFICANT_BITS = {"float64": 53, "float32": 24, "float16": 11, "bfloat16": 8, "tf32": 11}

# --- Sums, such as the result of an all-reduce ---

# How far rounding may take a sum, relative to the sizes of its terms.
SUM_ROUNDING = {"float64": 1e-4, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}

# --- Hyperparameters ---

# One side may have held a learning rate in a float32 tensor, and the other in a Python float.
HYPERPARAMETER_ROUNDING = 1e-6

# --- `trace diff`, between runs on other layouts or platforms (docs/diff.md has the figures) ---


class RoundingLimits(NamedTuple):
    """How far rounding may take two runs apart in one step."""

    gradient: float  # the distance of one gradient
    gradient_norm: float  # rounding errors point every way, and so change a norm far less
    weight_travel: float  # a weight's gap, as a share of the way that its updates have moved it


# In step 0, by the coarsest format that either run computes in. Those for float32 and bfloat16 were
# chosen with benchmarks/diff_tolerance.py, and the others are scaled from them.
DIFF_ROUNDING = {
    "float64": RoundingLimits(1e-5, 1e-5, 0.001),
    "float32": RoundingLimits(1e-3, 2e-4, 0.05),
    "tf32": RoundingLimits(0.015, 0.008, 0.4),
    "float16": RoundingLimits(0.015, 0.008, 0.4),
    "bfloat16": RoundingLimits(0.04, 0.02, 0.6),
}

# No gradient's limit grows beyond this, since unrelated tensors are only about 1.4 apart.
DIFF_LARGEST_LIMIT = 0.5

# With `--noise`, a distance counts if it is this many times that between the two good runs.
DIFF_NOISE_MARGIN = 4

# The norm of a global batch is put together from other shares in another layout. Integers have
# exact norms, but for the float64 arithmetic that joins them.
DIFF_BATCH_NORM = 1e-5
DIFF_INTEGER_BATCH_NORM = 1e-12

# --- `trace check --against`, between a run and a good run with the same seed and data ---

# Of outputs and gradients, if either run is under autocast to a 16-bit format.
BASELINE_HALF_PRECISION = 5e-2

# Of outputs and gradients, if either run is on a GPU, which may multiply in TF32.
BASELINE_ACCELERATOR = 5e-3

# Of updated weights, as a share of the update, which is small beside the weights themselves.
# 16-bit weights lose much of a small update to rounding.
BASELINE_UPDATE_SHARE = 0.02
BASELINE_UPDATE_SHARE_IN_HALF_PRECISION = 0.5

# Updated weights that are nearer than this agree, however small the update was.
BASELINE_SMALLEST_UPDATE_DISTANCE = 1e-6

# --- Replays ---

# A replay is "close" below this, by the coarsest format that the job computes in. That is about
# five roundings of a short format. Nondeterministic kernels stay below it for some steps.
REPLAY_CLOSE = {
    "float64": 1e-3,
    "float32": 1e-3,
    "tf32": 2.5e-3,
    "float16": 2.5e-3,
    "bfloat16": 0.02,
}

# Training makes rounding differences grow. So a replay is also close within this many times the
# distance between two replays, but never beyond the limit, since unrelated tensors are 1.4 apart.
REPLAY_NOISE_MARGIN = 4
REPLAY_LARGEST_LIMIT = 0.5

# A first difference below this may be a nondeterministic kernel's, in bfloat16 too, so the replay
# is repeated to find out.
REPLAY_POSSIBLE_ROUNDING = 0.02

# --- Capsules ---

# A capsule's run is "close" up to this. It may run on another device, with other kernels, so
# 16-bit tensors get the room that their few digits need.
CAPSULE_CLOSE = 1e-3
CAPSULE_CLOSE_IN_HALF_PRECISION = 5e-2
