"""What the readings of a `samples` event hold.

The role `sample_hash` has one hash for each sample. In a batch's event, the low bits are a hash of
the sample's labels, which are all of the batch's tensors but the largest. The other bits are a hash
of what the dataset stores for it, and so do not depend on augmentation.

The role `sample_statistics` has up to three tiny float32 tensors: `overall`, and the `means` and
standard `deviations` of the first channels or features.
"""

from typing import NamedTuple

LABEL_BITS = 20
MAX_CHANNELS = 16  # as many float32 numbers as a trace stores by value


class OverallStatistics(NamedTuple):
    """The elements of the tensor `overall`. Non-finite values count as 0."""

    mean: float
    deviation: float  # the standard deviation of all elements
    deviation_within: float  # that of a sample's elements around the sample's own mean
    least: float
    low: float  # the 2nd percentile
    high: float  # the 98th percentile
    greatest: float
    distinct: float  # how many different values there are among the `examined`
    examined: float  # how many elements the range was taken from
    samples: float
