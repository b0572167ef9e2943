"""Leads one rank through a replay: to the snapshot, through the step, and to a halt."""

import os
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from ranktrace._replay.agent.fake_peers import stand_in_for_peers
from ranktrace._replay.agent.reads import Reads
from ranktrace._replay.agent.seeds import repeat_seeds
from ranktrace._replay.agent.settings import repeat_settings
from ranktrace._replay.agent.shortcut import Journey
from ranktrace._replay.agent.step_watcher import Window
from ranktrace._replay.mailbox import FOLDER_VARIABLE, Mailbox, Moment, Orders
from ranktrace._tracer.format.vocabulary import Kind, Phase
from ranktrace._tracer.runtime.process import facts
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.snapshots.training_state import (
    UserNumbers,
    current_numbers,
    gather_state,
    take_snapshot,
)
from ranktrace._tracer.runtime.steps.first_release_counter import FirstReleaseStepCounter
from ranktrace._tracer.runtime.tensors.tensor_bundle import TensorBundle

# Long enough for peers that need nothing more from this rank; the others get it afterwards.
_PAUSE_SECONDS = 10
_PROGRESS_SECONDS = 0.1
# For a program that calls no module and no loader.
_SIGNS_OF_A_RANK = (
    (Kind.BACKWARD, Phase.BEGIN),
    (Kind.OPTIMIZER_STEP, Phase.BEGIN),
    (Kind.EXCEPTION, Phase.INSTANT),
    (Kind.EXIT, Phase.INSTANT),
)


class Conductor:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._mailbox = Mailbox(Path(os.environ[FOLDER_VARIABLE]))
        self._rank = -1
        self._orders: Orders | None = None
        self._journey: Journey | None = None
        self._window: Window | None = None
        self._origin: Counter[tuple[str, int]] | None = None  # the counts where the replay begins
        self._constants: UserNumbers | None = None
        self._has_begun = self._is_done = False
        self._reported = 0.0
        os.register_at_fork(after_in_child=self._leave_to_parent)
        os.register_at_fork(after_in_child=recorder.op_watchers.clear)
        recorder.on_step_end.append(lambda: self._trying(self._at_boundary))
        recorder.after_commit.append(lambda: self._trying(self._follow))
        recorder.before_training.append(lambda: self._trying(self._begin))
        if orders := self._mailbox.orders(facts.rank_facts()["rank"]):
            recorder.catalog.unwraps_libraries = not orders.is_of_first_release
        repeat_seeds(recorder, self._mailbox)
        stand_in_for_peers(recorder, self._mailbox)
        self._reads = Reads(self._mailbox)

    def _leave_to_parent(self) -> None:
        self._is_done |= self._has_begun

    def _begin(self) -> None:
        """By now the process knows its rank."""
        if self._has_begun:
            return
        identity = facts.rank_facts()
        orders = self._mailbox.orders(identity["rank"])
        if orders is None or (orders.is_grouped and not identity["from_process_group"]):
            return
        self._has_begun = True
        self._rank, self._orders = identity["rank"], orders
        if orders.is_of_first_release:
            self._recorder.counter = FirstReleaseStepCounter(self._recorder.counter)
        if orders.threads and orders.threads != torch.get_num_threads():
            torch.set_num_threads(orders.threads)
        repeat_settings(self._recorder, {} if orders.is_edited else orders.settings)
        if orders.shortcut:
            self._journey = Journey(self._recorder, orders.shortcut, orders.is_edited)
        else:
            self._origin = Counter()
        self._open_if_due()

    def _at_boundary(self) -> None:
        recorder, orders = self._recorder, self._orders
        if orders is None:
            return
        if self._journey and self._origin is None and self._journey.advance():
            recorder.event(Kind.RESTORE, details={"step": recorder.step}, stack=())
            self._origin = recorder.counts.copy()
        if orders.snapshot_at is not None and self._constants is None:
            self._constants = current_numbers(recorder)
        if recorder.step == orders.snapshot_at:
            parcel = TensorBundle()
            take_snapshot(recorder, parcel, gather_state(recorder, parcel, self._constants or {}))

    def _follow(self) -> None:
        recorder = self._recorder
        if not self._has_begun and any(recorder.counts[each] for each in _SIGNS_OF_A_RANK):
            self._begin()
        if (orders := self._orders) is None:
            return
        if time.monotonic() > self._reported + _PROGRESS_SECONDS:
            self._reported = time.monotonic()
            self._mailbox.post("progress", self._rank, recorder.step)
        self._open_if_due()
        if orders.until_step is not None:
            self._follow_edited(orders.until_step, orders.pauses)
        elif orders.end and self._has_passed(orders.end):
            self._halt(None, pause=orders.pauses)
        elif orders.end and (recorder.step > orders.last_step or self._is_ending()):
            self._halt(self._how_it_strayed(), pause=False)

    def _follow_edited(self, until: int, must_get_there: bool) -> None:
        if self._origin is not None and self._recorder.step >= until:
            self._halt(None, pause=True)
        elif self._is_ending():
            is_early = must_get_there or self._origin is None
            self._halt(self._how_it_strayed() if is_early else None, pause=False)

    def _open_if_due(self) -> None:
        orders = self._orders
        if orders is None or self._window or self._origin is None:
            return
        if orders.begin is None or self._has_passed(orders.begin):
            self._recorder.event(Kind.WATCH, stack=())
            self._window = Window(self._recorder, orders.watch, self._mailbox, self._rank)
            settings, watch = self._recorder.settings, orders.watch
            if watch.ops or watch.keep:
                level = "op" if watch.ops else settings.level
                wanted = replace(settings, level=level, keep=watch.keep, steps=[], match=[])
                self._recorder.change_settings(wanted)

    def _has_passed(self, moment: Moment) -> bool:
        key = moment.kind, moment.phase
        counts, origin = self._recorder.counts, self._origin
        return origin is not None and counts[key] - origin[key] >= moment.ordinal

    def _is_ending(self) -> bool:
        return bool(self._recorder.counts[Kind.EXIT, Phase.INSTANT])

    def _how_it_strayed(self) -> str:
        if self._origin is None:
            return f"rank {self._rank} ended before it reached the snapshot"
        return f"rank {self._rank} {'ended early' if self._is_ending() else 'took another course'}"

    def _halt(self, shortfall: str | None, *, pause: bool) -> None:
        self._is_done = True
        self._reads.note_open_files()
        seen = self._window.close() if self._window else {}
        for task in self._recorder.on_exit:
            task()
        self._recorder.drain()
        seen["events"] = self._recorder.event(Kind.WATCH, "end", stack=())
        self._recorder.log.commit()
        self._mailbox.post("report", self._rank, {"shortfall": shortfall, **seen})
        time.sleep(_PAUSE_SECONDS if pause else 0)

    def _trying(self, work: Callable[[], None]) -> None:
        """The recorder would swallow a failure, and the supervisor wait in vain."""
        if self._is_done:
            return
        try:
            work()
        except Exception as error:
            self._is_done = True
            cause = f"rank {self._rank} failed with {type(error).__name__}: {error}"
            self._mailbox.post("report", self._rank, {"shortfall": cause})
