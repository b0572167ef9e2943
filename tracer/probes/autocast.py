"""Notices an autocast region that stays open, with its cache of cast weights, across an update."""

import torch

from ..format.vocabulary import Kind
from ..runtime.patching import Observation, intercept
from ..runtime.recorder import Recorder
from ..runtime.stacks import Stack, current_stack
from ..torch_private import autocast_depth


def install(recorder: Recorder) -> None:
    region = _Region(recorder)
    intercept(recorder, torch.autocast, "__enter__", region.enter)
    intercept(recorder, torch, "clear_autocast_cache", region.clear)
    recorder.on_computing.append(region.look)


class _Region:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._stack: Stack = ()
        self._filled_at: int | None = None  # the step in which the cache was first used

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
        is_on = torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")
        if not (is_on and torch.is_autocast_cache_enabled() and autocast_depth()):
            return
        if self._filled_at is None and recorder.thread.in_forward:
            self._filled_at = recorder.step
        is_stale = self._filled_at is not None and self._filled_at < recorder.step
        if is_stale and recorder.is_first_mention((Kind.AUTOCAST_KEPT, self._stack)):
            recorder.event(Kind.AUTOCAST_KEPT, stack=self._stack)
