"""Private parts of torch's data loaders, optimizers, schedulers, mixed precision and CUDA."""

import itertools
from collections.abc import Callable
from typing import Any

import torch

# The iterator of a DataLoader, and two of its methods.
LOADER_ITERATOR = torch.utils.data.dataloader._BaseDataLoaderIter
NEXT_INDEX = "_next_index"
RESTART_PASS = "_reset"
# The two functions that `clip_grad_norm_` calls, in its own module.
MEASURE_GRADIENTS = "_get_total_norm"
SCALE_GRADIENTS = "_clip_grads_with_norm_"
# The attributes of a scheduler that chains others.
SCHEDULER_PARTS = "_schedulers"
MILESTONES = "_milestones"
# The attribute in which a GradScaler keeps its state for each optimizer, by the optimizer's id.
SCALER_OPTIMIZER_STATES = "_per_optimizer_states"
SCALER_FACTORS = ("_growth_factor", "_backoff_factor")  # by which `update` changes the scale


def is_sampler_length_explicit(sampler: torch.utils.data.RandomSampler) -> bool:
    """Return whether a random sampler was given `num_samples`."""
    return sampler._num_samples is not None


def own_fetcher(iterator: object) -> Any:
    """Return the object that reads and collates a loader's samples, or None if workers do that."""
    return vars(iterator).get("_dataset_fetcher")


def dataset_of(iterator: object) -> object:
    """Return the dataset that a loader's iterator reads."""
    return vars(iterator).get("_dataset")


def skip_indices(iterator: Any, count: int) -> None:
    """Advance a pass over a loader by `count` batches, without loading them."""
    for _ in itertools.islice(iterator._sampler_iter, count):
        pass


def autocast_depth() -> int:
    """Return how many autocast regions are open on this thread, enabled or not."""
    torch.autocast_increment_nesting()
    return int(torch.autocast_decrement_nesting())


def scaler_scale(scaler: Any) -> torch.Tensor | None:
    """Return a GradScaler's scale as a tensor. `get_scale()` would wait for the device."""
    scale: torch.Tensor | None = scaler._scale
    return scale


def when_cuda_starts(callback: Callable[[], None]) -> None:
    """Run `callback` when CUDA is initialised, before the script's own seeds are applied."""
    torch.cuda._lazy_call(callback)
