"""Notices an autocast region that stays open across an update.

Such a region keeps its cache of cast weights, so later forward passes use the old weights.
"""

from collections import Counter

import torch

from ranktrace._tracer.format.event_details import AutocastKeptDetails
from ranktrace._tracer.format.vocabulary import Kind, Phase
from ranktrace._tracer.runtime.patching import Observation, intercept
from ranktrace._tracer.runtime.process.stacks import Stack, current_stack
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.torch_private.training import autocast_depth

# The most reports for each `with autocast` line. One is too few, since the first forward passes
# may be of models that did not change.
_MAX_REPORTS = 16


def install(recorder: Recorder) -> None:
    """Observe the opening of autocast regions, and the clearing of their cache."""
    probe = _AutocastProbe(recorder)
    # These calls are frequent and record no event, so they leave the commit to the next probe.
    intercept(recorder, torch.autocast, "__enter__", probe.enter_region, commit=False)
    intercept(recorder, torch, "clear_autocast_cache", probe.clear_cache, commit=False)
    recorder.hooks.before_batch_or_forward.append(probe.check_cache)
    recorder.hooks.on_trace_opened.append(probe.reports.clear)


class _AutocastProbe:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._stack: Stack = ()  # that opened the outermost region
        self._filled_in_step: int | None = None  # when the cache was first used
        self._first_forward = 0  # how many forward passes came before that
        self.reports: Counter[Stack] = Counter()

    def enter_region(self, _autocast: object, /) -> Observation:
        if not autocast_depth() and self._recorder.backward is None:
            self._stack = current_stack()
        yield from ()  # a probe must be a generator, but this one has nothing to do after the call

    def clear_cache(self) -> Observation:
        """torch calls this when the outermost region closes."""
        self._filled_in_step = None
        yield from ()  # a probe must be a generator, but this one has nothing to do after the call

    def check_cache(self) -> None:
        """Record an event if the coming forward pass uses a cache from an earlier step."""
        recorder = self._recorder
        if not recorder.thread.in_forward:
            return
        is_enabled = torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")
        if not (is_enabled and torch.is_autocast_cache_enabled() and autocast_depth()):
            return
        if self._filled_in_step is None:
            self._filled_in_step = recorder.step
            self._first_forward = recorder.counts[Kind.FORWARD, Phase.BEGIN]
        if self._filled_in_step < recorder.step and self.reports[self._stack] < _MAX_REPORTS:
            self.reports[self._stack] += 1
            details = AutocastKeptDetails(first_forward=self._first_forward)
            recorder.event(Kind.AUTOCAST_KEPT, details=details, stack=self._stack)
