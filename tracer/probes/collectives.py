"""Records every collective and point-to-point call, from Python, C++ or compiled code.

The calls are tapped in torch's dispatcher. The caller gets the backend's own Work object, and
nothing waits that would not have waited. A result is read when its caller waits for it. If C++ code
waits, or nobody, the end of the call is noticed by polling the Work. Calls that NCCL coalesces do
not run before their batch is complete, so their results are read when the batch is waited for.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from ranktrace._tracer.format.event_details import CollectiveOutcome, WaitDetails
from ranktrace._tracer.format.vocabulary import Kind, Note, Role
from ranktrace._tracer.runtime.collectives.device_progress import (
    DeviceProgress,
    device_progress_of,
    queueing_device,
)
from ranktrace._tracer.runtime.collectives.kept_results import (
    CollectiveOutput,
    KeptResult,
    KeptResults,
)
from ranktrace._tracer.runtime.collectives.operators import (
    OPERATORS,
    C10dOperator,
    comes_from_python,
    comes_through_api,
    describe_call,
    hides_its_work,
    place_shares,
)
from ranktrace._tracer.runtime.collectives.premul_factor import PremulFactor
from ranktrace._tracer.runtime.collectives.unwaited_results import UnwaitedResults
from ranktrace._tracer.runtime.identity import IdentityMap
from ranktrace._tracer.runtime.patching import Observation, intercept, observed
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.spans import Span
from ranktrace._tracer.runtime.tensors.named import NamedTensor, tensors_in
from ranktrace._tracer.torch_private.autograd import inside_autograd_engine
from ranktrace._tracer.torch_private.dispatcher import tap_operator
from ranktrace._tracer.torch_private.distributed import (
    END_COALESCING,
    END_ESTIMATING,
    START_COALESCING,
    START_ESTIMATING,
    group_ranks,
)

_MAX_POLLED = 64  # holding a Work holds its tensors, so the oldest are let go
_MAX_KEPT_TENSORS = 1 << 20  # in effect no limit: a replay needs every result

_libraries: list[torch.library.Library] = []  # a library's kernels go when it is collected
# The replay of one rank alone adds a function here, which performs each call in place of the peers.
stand_ins: list[Callable[[CollectiveOutput, Callable[[], Any]], Any]] = []


def install(recorder: Recorder) -> None:
    """Observe the operators of c10d, and the ways of waiting for their Work."""
    if not dist.is_available():
        return
    probe = _CollectiveProbe(recorder)
    library = torch.library.Library("c10d", "IMPL")
    _libraries.append(library)
    for name, operator in OPERATORS.items():
        if hasattr(torch.ops.c10d, name):
            run = functools.partial(_run, operator)
            issue = functools.partial(probe.issue, operator)
            tap_operator(library, name, observed(recorder, run, issue))
    intercept(recorder, dist.Work, "wait", probe.wait)
    for name in ("get_future", "is_completed"):
        intercept(recorder, dist.Work, name, functools.partial(probe.wait_indirectly, name))
    intercept(recorder, dist.ProcessGroup, START_COALESCING, probe.start_batch, commit=False)
    intercept(recorder, dist.ProcessGroup, END_COALESCING, probe.end_batch)
    nccl = getattr(dist, "ProcessGroupNCCL", None)
    if hasattr(nccl, START_ESTIMATING):
        intercept(recorder, nccl, START_ESTIMATING, functools.partial(probe.set_estimating, True))
        intercept(recorder, nccl, END_ESTIMATING, functools.partial(probe.set_estimating, False))
    recorder.hooks.before_commit.append(probe.poll)
    recorder.hooks.on_trace_opened.append(probe.forget_devices)


@dataclass(eq=False)
class _IssuedCollective:
    """A collective that was issued. It lives as long as its Work, which holds its tensors too."""

    span: Span[CollectiveOutcome]
    results: list[NamedTensor]
    is_async: bool
    has_ended: bool = False
    has_indirect_wait: bool = False
    is_on_device: bool = False
    is_only_queued: bool = False  # when its call and its `wait` return
    kept: KeptResult | None = None  # with `--keep collectives`

    def read_results(self) -> None:
        results, self.results = self.results, []
        self.span.read(Role.RECEIVED, results)
        if self.kept:
            self.kept.copy()

    def end(self) -> None:
        if not self.has_ended:
            self.has_ended = True
            self.span.end()


class _CollectiveProbe:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._issued: IdentityMap[dist.Work, _IssuedCollective] = IdentityMap()
        self._polled: dict[_IssuedCollective, dist.Work] = {}  # oldest first
        # The newest is not polled until its caller has received the very Work object that we hold.
        self._newest: _IssuedCollective | None = None
        self._polls_to_skip = 0
        self._group_labels: IdentityMap[dist.ProcessGroup, str] = IdentityMap()
        self._kept_results = KeptResults(recorder)
        self._progress: DeviceProgress | None = None
        self._unwaited = UnwaitedResults(recorder)
        self._factor = PremulFactor()
        self._factor.install(recorder)
        # The calls that NCCL coalesces: by their group while they are issued, then by their Work.
        self._open_batches: IdentityMap[dist.ProcessGroup, list[_IssuedCollective]] = IdentityMap()
        self._sent_batches: IdentityMap[dist.Work, list[_IssuedCollective]] = IdentityMap()
        self._is_estimating = False

    def issue(self, operator: C10dOperator, _run: object, arguments: dict[str, Any]) -> Observation:
        """Observe the call of an operator. Its span stays open if the call returns a Work."""
        if self._is_estimating:
            return
        recorder = self._recorder
        group = dist.ProcessGroup.unbox(arguments["process_group"])
        sent = tensors_in(arguments.get(operator.sends or ""))
        results = tensors_in(arguments.get(operator.receives or ""))
        payload = sent or results
        batch = self._open_batches.get(group)
        in_backward = recorder.backward is not None or inside_autograd_engine()
        details = describe_call(self._label(group), arguments, payload, in_backward=in_backward)
        factor = self._factor.latest
        if factor is not None and details.get("op") == "premul_sum" and comes_through_api():
            details["factor"] = factor
        if batch is not None:
            details["coalesced"] = True
        if operator.is_flat and len(sent) == len(results):
            if operator.name == "all_gather":
                sent = place_shares(sent, results, group.rank())
            else:
                results = place_shares(results, sent, group.rank())
        # What other ranks hold before a broadcast, or after a reduce, is scratch memory.
        if details.get("root") != group.rank():
            if operator.name == "broadcast":
                sent = []
            elif operator.name == "reduce":
                results = []

        span = recorder.span(Kind.COLLECTIVE, operator.name, details)
        span.read(Role.SENT, sent)
        collective = _IssuedCollective(span, results, details["async"])
        follow_on_device = None
        device = queueing_device(group, payload)
        if device and batch is None and not recorder.is_muted:
            self._progress = device_progress_of(recorder.log)
            follow_on_device = self._progress.prepare(span, device, details)

        try:
            returned = yield
        except GeneratorExit:
            span.note_exception()
            collective.end()
            raise

        boxed_work = returned[-1] if isinstance(returned, tuple) else returned
        if batch is not None:  # a Work of its own would never be completed
            self._hold_back(collective, _output_of(operator, arguments), batch)
            return
        work = None if boxed_work is None else dist.Work.unbox(boxed_work)
        if self._kept_results.are_wanted:
            collective.kept = self._kept_results.expect(
                _output_of(operator, arguments),
                work,
                is_async=collective.is_async,
                from_python=comes_from_python(),
            )
        if follow_on_device and follow_on_device(work):
            span.outcome["queued"] = True
        if work is None:
            if not collective.is_async:  # NCCL ran it on the caller's stream
                collective.read_results()
            self._end_without_own_wait(collective)
            return
        collective.is_on_device = not all(named.tensor.is_cpu for named in tensors_in(arguments))
        collective.is_only_queued = collective.is_on_device and group.name() != "gloo"
        if collective.is_only_queued and hides_its_work():
            # Holding it would keep its buffers in a CUDA graph's pool, which Inductor checks.
            collective.end()
            return
        self._issued[work] = self._newest = collective
        self._polled[collective] = work
        if collective.is_async and _may_be_read_early(collective) and comes_through_api():
            self._unwaited.add(work, results)
        # At the level `op`, one more probe runs before the call returns.
        is_op_level = recorder.records_submodules and recorder.settings.level == "op"
        self._polls_to_skip = 2 if is_op_level else 1
        if len(self._polled) > _MAX_POLLED:
            oldest = next(iter(self._polled))
            del self._polled[oldest]

    def wait(self, work: dist.Work, /, *_args: Any, **_kwargs: Any) -> Observation:
        """Observe `Work.wait`, after which the results can be read."""
        self._unwaited.release(work)
        if batch := self._sent_batches.get(work):
            self._sent_batches.discard(work)
            yield
            for coalesced in batch:
                coalesced.read_results()
            return
        collective = self._issued.get(work)
        if collective is None:
            return
        recorder, span = self._recorder, collective.span
        self._polled.pop(collective, None)
        if collective.is_async:
            recorder.event(Kind.WAIT, span.subject, link=span.seq)
        try:
            yield
        except GeneratorExit:
            span.note_exception()
            raise
        else:
            collective.read_results()
        finally:
            collective.end()

    def wait_indirectly(self, how: str, work: dist.Work, /) -> Observation:
        """Observe the other ways of waiting: taking a future, or asking until the Work is done."""
        self._unwaited.release(work)  # the wait itself is out of sight
        collective = self._issued.get(work)
        if collective and collective.is_async and not collective.has_indirect_wait:
            collective.has_indirect_wait = True
            span = collective.span
            details: WaitDetails = {"how": how}
            self._recorder.event(Kind.WAIT, span.subject, details, link=span.seq)
            if collective.kept and collective.is_on_device:
                collective.kept.copy_when_done(work)
        yield from ()

    def start_batch(self, group: dist.ProcessGroup, /, *_args: Any, **_kwargs: Any) -> Observation:
        """Observe the start of `_coalescing_manager(device=...)` or of `batch_isend_irecv`."""
        yield
        self._open_batches[group] = []

    def end_batch(self, group: dist.ProcessGroup, /, *_args: Any, **_kwargs: Any) -> Observation:
        """Observe the launch of the calls that were held back."""
        batch = self._open_batches.get(group) or []
        self._open_batches.discard(group)
        work = yield
        if work is None:  # NCCL ran them on the caller's stream
            for collective in batch:
                collective.read_results()
            return
        self._sent_batches[work] = batch
        results = []
        for collective in filter(_may_be_read_early, batch):
            results += collective.results
        if results:
            self._unwaited.add(work, results)

    def set_estimating(self, is_estimating: bool, /, *_args: Any) -> Observation:
        """Calls whose time NCCL only estimates never take place, so they are not recorded."""
        self._is_estimating = is_estimating
        yield from ()

    def poll(self) -> None:
        """End the spans of finished collectives that C++ code waits for, or nobody."""
        if self._progress:
            self._progress.poll()
        newest = self._newest
        self._polls_to_skip -= 1
        if self._polls_to_skip <= 0:
            self._newest = None
        for collective, work in list(self._polled.items()):
            # A device's are let go at once: they hold its memory, and asking may spoil a capture.
            if collective is not newest and (collective.is_only_queued or work.is_completed()):
                self._polled.pop(collective, None)
                collective.end()

    def forget_devices(self) -> None:
        self._progress = None

    def _hold_back(
        self,
        collective: _IssuedCollective,
        output: CollectiveOutput,
        batch: list[_IssuedCollective],
    ) -> None:
        batch.append(collective)
        if self._kept_results.are_wanted:
            collective.kept = self._kept_results.expect(
                output, None, is_async=True, from_python=True
            )
        self._end_without_own_wait(collective)

    def _end_without_own_wait(self, collective: _IssuedCollective) -> None:
        """The caller waits for a whole batch, on a handle that is not this call's."""
        if collective.is_async:
            span = collective.span
            details: WaitDetails = {"how": "batched"}
            self._recorder.event(Kind.WAIT, span.subject, details, link=span.seq)
        collective.end()

    def _label(self, group: dist.ProcessGroup) -> str:
        """Label a group by torch's name, which all its ranks share but a new world uses again."""
        recorder = self._recorder
        label = self._group_labels.get(group)
        if label is None:
            if not group_ranks(group):
                return ""
            label = self._group_labels[group] = recorder.labels.fresh(group.group_name)
        if recorder.is_first_time((Note.GROUP, label)):
            note = {"ranks": group_ranks(group), "backend": group.name()}
            recorder.log.note(Note.GROUP + label, note)
        return label


def _may_be_read_early(collective: _IssuedCollective) -> bool:
    """Return whether another probe might read the results. A pipeline's receives are its own."""
    return bool(collective.results) and collective.span.subject != "recv"


def _run(operator: C10dOperator, run: Callable[[], Any], arguments: dict[str, Any]) -> Any:
    if not stand_ins:
        return run()
    if "wait_all_ranks" in arguments:  # a monitored barrier, which returns nothing
        return None
    return stand_ins[0](_output_of(operator, arguments), run)


def _output_of(operator: C10dOperator, arguments: dict[str, Any]) -> CollectiveOutput:
    results = tensors_in(arguments.get(operator.receives or ""), most=_MAX_KEPT_TENSORS)
    return CollectiveOutput(operator.name, results)
