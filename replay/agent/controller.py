"""Leads one rank through a replay: to the snapshot, through the replayed step, and to a halt.

The script runs as it always does. The controller only acts in the recorder's callbacks, where it
compares the count of events so far with the positions that its `AgentConfig` names.
"""

import os
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from ranktrace._replay.agent.determinism import repeat_seeds, repeat_settings
from ranktrace._replay.agent.fake_peers import install_fake_peers
from ranktrace._replay.agent.fast_forward import FastForward, ShortcutError
from ranktrace._replay.agent.opened_files import OpenedFiles
from ranktrace._replay.agent.step_watcher import StepWatcher
from ranktrace._replay.mailbox import (
    FOLDER_VARIABLE,
    AgentConfig,
    AgentReport,
    EventOrdinal,
    Mailbox,
    MailTopic,
    ShortcutFailure,
)
from ranktrace._replay.verify.runner import ExperimentRunner
from ranktrace._tracer.format.event_details import RestoreDetails
from ranktrace._tracer.format.vocabulary import Kind, Phase
from ranktrace._tracer.runtime.process import facts
from ranktrace._tracer.runtime.process.stacks import traceback_stack
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.snapshots.training_state import (
    UserNumbers,
    current_numbers,
    gather_state,
    take_snapshot,
)
from ranktrace._tracer.runtime.steps.first_release_counter import FirstReleaseStepCounter
from ranktrace._tracer.runtime.tensors.tensor_bundle import TensorBundle

# A rank that has reported waits this long to be killed. That is enough for peers that need nothing
# more from it. Afterwards it runs on, for the sake of peers that do.
_PAUSE_SECONDS = 10
_PROGRESS_INTERVAL_SECONDS = 0.1
_MAX_MESSAGE_LENGTH = 200
# Training usually begins with a module or a loader. These events show it in a program with neither.
_SIGNS_OF_TRAINING = (
    (Kind.BACKWARD, Phase.BEGIN),
    (Kind.OPTIMIZER_STEP, Phase.BEGIN),
    (Kind.EXCEPTION, Phase.INSTANT),
    (Kind.EXIT, Phase.INSTANT),
)


class ReplayController:
    """The agent of one process. Making one hooks it into the recorder."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._mailbox = Mailbox(Path(os.environ[FOLDER_VARIABLE]))
        self._rank = -1
        self._config: AgentConfig | None = None  # known once training has begun
        self._fast_forward: FastForward | None = None
        self._step_watcher: StepWatcher | None = None
        self._experiments: ExperimentRunner | None = None
        # The recorder's counts of events where real computation began; None until then.
        self._counts_at_start: Counter[tuple[str, int]] | None = None
        # The script's numbers after its first step, to tell constants from state in a snapshot.
        self._initial_numbers: UserNumbers | None = None
        self._is_done = False
        self._last_progress_time = 0.0

        os.register_at_fork(after_in_child=self._disable_in_child)
        os.register_at_fork(after_in_child=recorder.hooks.op_watchers.clear)
        recorder.hooks.before_training.append(self._reporting_failure(self._begin))
        recorder.hooks.on_step_end.append(self._reporting_failure(self._at_step_end))
        recorder.hooks.after_commit.append(self._reporting_failure(self._after_events))
        recorder.hooks.on_exception.append(self._on_exception)
        if config := self._mailbox.agent_config(facts.rank_facts()["rank"]):
            recorder.catalog.unwraps_libraries = not config.is_of_first_release
            recorder.sees_direct_backward = not config.is_of_first_release
            if config.watch.experiments:
                self._experiments = ExperimentRunner(recorder, config.watch.experiments)
        repeat_seeds(recorder, self._mailbox)
        install_fake_peers(recorder, self._mailbox)
        self._opened_files = OpenedFiles(self._mailbox)

    def _reporting_failure(self, callback: Callable[[], None]) -> Callable[[], None]:
        """Wrap a callback. The recorder would swallow its exception, and `trace` wait in vain."""

        def wrapper() -> None:
            if self._is_done:
                return
            try:
                callback()
            except ShortcutError as error:
                self._give_up(f"on rank {self._rank}, {error}", error.failure)
            except Exception as error:
                self._give_up(f"rank {self._rank} failed with {type(error).__name__}: {error}")

        return wrapper

    def _give_up(self, shortfall: str, failure: ShortcutFailure | None = None) -> None:
        self._is_done = True
        report = AgentReport(shortfall=shortfall, shortcut_failure=failure)
        self._mailbox.post(MailTopic.REPORT, self._rank, report)

    def _on_exception(self, error: BaseException) -> None:
        """Report a crash on the way to the snapshot, since dry steps are not in the trace."""
        if self._fast_forward is None or self._is_computing or self._is_done:
            return
        step = self._recorder.step
        reason = f"rank {self._rank} raised {type(error).__name__} in step {step}"
        if stack := traceback_stack(error.__traceback__):
            file, line, _ = stack[0]
            reason += f", at {Path(file).name}:{line}"
        message = str(error).strip().partition("\n")[0][:_MAX_MESSAGE_LENGTH]
        self._give_up(f"{reason}: {message}" if message else reason, ShortcutFailure(step))

    def _disable_in_child(self) -> None:
        """A fork during training is a DataLoader worker or the like, and not the rank."""
        if self._config is not None:
            self._is_done = True

    def _begin(self) -> None:
        """Read this rank's configuration. Only now, as training begins, is the rank certain."""
        if self._config is not None:
            return
        identity = facts.rank_facts()
        config = self._mailbox.agent_config(identity["rank"])
        if config is None or (config.is_grouped and not identity["from_process_group"]):
            return
        self._rank = identity["rank"]
        self._config = config
        if config.is_of_first_release:
            self._recorder.counter = FirstReleaseStepCounter(self._recorder.counter)
        if config.threads and config.threads != torch.get_num_threads():
            torch.set_num_threads(config.threads)
        repeat_settings(self._recorder, {} if config.is_edited else config.settings)
        if config.shortcut:
            self._fast_forward = FastForward(
                self._recorder, config.shortcut, self._mailbox, config.is_edited
            )
            hook = self._reporting_failure(self._fast_forward.before_batch_or_forward)
            self._recorder.hooks.before_batch_or_forward.insert(0, hook)
        else:
            self._counts_at_start = Counter()
        self._watch_if_due(config)

    def _at_step_end(self) -> None:
        recorder = self._recorder
        if self._config is None:
            return
        if self._fast_forward and not self._is_computing and self._fast_forward.advance():
            recorder.event(Kind.RESTORE, details=RestoreDetails(step=recorder.step), stack=())
            self._counts_at_start = recorder.counts.copy()
        if self._config.snapshot_at is not None:
            self._snapshot_if_due(self._config.snapshot_at)

    def _snapshot_if_due(self, step: int) -> None:
        recorder = self._recorder
        if self._initial_numbers is None:
            self._initial_numbers = current_numbers(recorder)
        if recorder.step == step:
            bundle = TensorBundle()
            take_snapshot(recorder, bundle, gather_state(recorder, bundle, self._initial_numbers))

    def _after_events(self) -> None:
        recorder = self._recorder
        if self._config is None and any(recorder.counts[sign] for sign in _SIGNS_OF_TRAINING):
            self._begin()
        config = self._config
        if config is None:
            return
        if time.monotonic() > self._last_progress_time + _PROGRESS_INTERVAL_SECONDS:
            self._last_progress_time = time.monotonic()
            self._mailbox.post(MailTopic.PROGRESS, self._rank, recorder.step)
        self._watch_if_due(config)
        if config.until_step is not None:
            self._halt_edited_if_due(config.until_step, must_get_there=config.pauses)
        elif config.end and self._has_passed(config.end):
            self._halt(None, pause=config.pauses)
        elif config.end and (recorder.step > config.last_step or self._is_exiting):
            self._halt(self._describe_shortfall(), pause=False)

    def _halt_edited_if_due(self, until_step: int, *, must_get_there: bool) -> None:
        if self._is_computing and self._recorder.step >= until_step:
            self._halt(None, pause=True)
        elif self._is_exiting:
            is_early = must_get_there or not self._is_computing
            self._halt(self._describe_shortfall() if is_early else None, pause=False)

    def _watch_if_due(self, config: AgentConfig) -> None:
        """Begin to watch ops, once the replayed step has been reached."""
        if self._step_watcher or not self._is_computing:
            return
        if config.begin is not None and not self._has_passed(config.begin):
            return
        recorder = self._recorder
        watch = config.watch
        recorder.event(Kind.WATCH, stack=())
        self._step_watcher = StepWatcher(recorder, watch, self._mailbox, self._rank)
        if watch.ops or watch.keep:
            level = "op" if watch.ops else recorder.settings.level
            deeper = replace(recorder.settings, level=level, keep=watch.keep, steps=[], match=[])
            recorder.change_settings(deeper)
        if self._experiments:
            self._experiments.begin()

    @property
    def _is_computing(self) -> bool:
        """Whether the snapshot has been restored, or none is needed."""
        return self._counts_at_start is not None

    @property
    def _is_exiting(self) -> bool:
        return bool(self._recorder.counts[Kind.EXIT, Phase.INSTANT])

    def _has_passed(self, event: EventOrdinal) -> bool:
        if self._counts_at_start is None:
            return False
        key = (event.kind, event.phase)
        return self._recorder.counts[key] - self._counts_at_start[key] >= event.ordinal

    def _describe_shortfall(self) -> str:
        if not self._is_computing:
            step = self._recorder.step
            return f"rank {self._rank} ended in step {step}, before it reached the snapshot"
        if self._is_exiting:
            return f"rank {self._rank} ended early"
        return f"rank {self._rank} took another course"

    def _halt(self, shortfall: str | None, *, pause: bool) -> None:
        """Finish the trace and report. `trace` kills the job once all ranks have done so."""
        recorder = self._recorder
        self._is_done = True
        self._opened_files.note_open_descriptors()
        report = AgentReport()
        if self._step_watcher:
            experiments = self._experiments.close() if self._experiments else None
            report = replace(self._step_watcher.close(), experiments=experiments)
        for task in recorder.hooks.on_exit:
            task()
        recorder.drain()
        report.shortfall = shortfall
        if not self._is_computing:
            report.shortcut_failure = ShortcutFailure(recorder.step)
        report.events = recorder.event(Kind.WATCH, "end", stack=())
        recorder.log.commit()
        self._mailbox.post(MailTopic.REPORT, self._rank, report)
        if pause:
            time.sleep(_PAUSE_SECONDS)
