"""Notices an autocast region that stays open, with its cache of cast weights, across an update."""

from collections import Counter

import torch

from ranktrace._tracer.format.vocabulary import Kind, Phase
from ranktrace._tracer.runtime.patching import Observation, intercept
from ranktrace._tracer.runtime.process.stacks import Stack, current_stack
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.torch_private.tensors import autocast_depth

_MOST_REPORTS = 16  # for each line, since the first forwards may be of models that did not change


def install(recorder: Recorder) -> None:
    region = _Region(recorder)
    intercept(recorder, torch.autocast, "__enter__", region.enter, commit=False)
    intercept(recorder, torch, "clear_autocast_cache", region.clear, commit=False)
    recorder.before_batch_or_forward.append(region.look)
    recorder.on_trace_opened.append(region.reports.clear)


class _Region:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._stack: Stack = ()
        self._filled_at: int | None = None  # the step in which the cache was first used
        self._first_forward = 0  # how many forwards came before that
        self.reports: Counter[Stack] = Counter()

    def enter(self, _autocast: object, /) -> Observation:
        if not autocast_depth() and self._recorder.backward is None:
            self._stack = current_stack()
        yield from ()

    def clear(self) -> Observation:
        """torch calls this when the outermost region closes."""
        self._filled_at = None
        yield from ()

    def look(self) -> None:
        recorder = self._recorder
        if not recorder.thread.in_forward:
            return
        is_on = torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")
        if not (is_on and torch.is_autocast_cache_enabled() and autocast_depth()):
            return
        if self._filled_at is None:
            self._filled_at = recorder.step
            self._first_forward = recorder.counts[Kind.FORWARD, Phase.BEGIN]
        if self._filled_at < recorder.step and self.reports[self._stack] < _MOST_REPORTS:
            self.reports[self._stack] += 1
            details = {"first_forward": self._first_forward}
            recorder.event(Kind.AUTOCAST_KEPT, details=details, stack=self._stack)
