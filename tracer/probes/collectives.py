"""Records every collective and point-to-point call, from Python, C++ or compiled code.

The calls are tapped in torch's dispatcher. The caller gets the backend's own Work object, and
nothing waits that would not have waited. A result is read when its caller waits for it. If C++ code
waits, or nobody, the end of the call is noticed by polling the Work.
"""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from traceback import walk_stack
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ranktrace._tracer.fingerprint.dtypes import dtype_name
from ranktrace._tracer.fingerprint.placement import FlatSlice
from ranktrace._tracer.format.event_details import CollectiveDetails, CollectiveOutcome, WaitDetails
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
from ranktrace._tracer.runtime.identity import IdentityMap
from ranktrace._tracer.runtime.patching import Observation, intercept, observed
from ranktrace._tracer.runtime.process.stacks import is_called_by_user
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.spans import Span
from ranktrace._tracer.runtime.steps.autograd_graph import edges_behind
from ranktrace._tracer.runtime.tensors.named import NamedTensor, tensors_in
from ranktrace._tracer.torch_private.autograd import inside_autograd_engine
from ranktrace._tracer.torch_private.dispatcher import tap_operator
from ranktrace._tracer.torch_private.distributed import group_ranks

_MAX_POLLED = 64  # holding a Work holds its tensors, so the oldest are let go
_MAX_KEPT_TENSORS = 1 << 20  # in effect no limit: a replay needs every result
# Between a call such as `dist.all_reduce` and us lie only these modules.
_API_MODULES = ("torch.distributed.distributed_c10d", "torch.distributed.c10d_logger")
# These lie between any caller and us.
_DISPATCHING_MODULES = ("ranktrace.", "torch._ops")


class _C10dOperator(NamedTuple):
    name: str  # in the trace
    sends: str | None  # the names of the arguments that hold the tensors
    receives: str | None
    is_flat: bool = False  # each rank's share lies in one tensor of all shares


_OPERATORS = {
    "allreduce_": _C10dOperator("all_reduce", "tensors", "tensors"),
    "allreduce_coalesced_": _C10dOperator("all_reduce", "tensors", "tensors"),
    "allgather_": _C10dOperator("all_gather", "input_tensors", "output_tensors"),
    "_allgather_base_": _C10dOperator("all_gather", "input_tensor", "output_tensor", is_flat=True),
    "allgather_coalesced_": _C10dOperator("all_gather", "input_list", "output_lists"),
    "allgather_into_tensor_coalesced_": _C10dOperator(
        "all_gather", "inputs", "outputs", is_flat=True
    ),
    "reduce_scatter_": _C10dOperator("reduce_scatter", "input_tensors", "output_tensors"),
    "_reduce_scatter_base_": _C10dOperator(
        "reduce_scatter", "input_tensor", "output_tensor", is_flat=True
    ),
    "reduce_scatter_tensor_coalesced_": _C10dOperator(
        "reduce_scatter", "inputs", "outputs", is_flat=True
    ),
    "alltoall_": _C10dOperator("all_to_all", "input_tensors", "output_tensors"),
    "alltoall_base_": _C10dOperator("all_to_all", "input", "output"),
    "broadcast_": _C10dOperator("broadcast", "tensors", "tensors"),
    "reduce_": _C10dOperator("reduce", "tensors", "tensors"),
    "gather_": _C10dOperator("gather", "input_tensors", "output_tensors"),
    "scatter_": _C10dOperator("scatter", "input_tensors", "output_tensors"),
    "send": _C10dOperator("send", "tensors", None),
    "recv_": _C10dOperator("recv", None, "tensors"),
    "recv_any_source_": _C10dOperator("recv", None, "tensors"),
    "barrier": _C10dOperator("barrier", None, None),
    "monitored_barrier_": _C10dOperator("barrier", None, None),
}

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
    for name, operator in _OPERATORS.items():
        if hasattr(torch.ops.c10d, name):
            run = functools.partial(_run, operator)
            issue = functools.partial(probe.issue, operator)
            tap_operator(library, name, observed(recorder, run, issue))
    intercept(recorder, dist.Work, "wait", probe.wait)
    for name in ("get_future", "is_completed"):
        intercept(recorder, dist.Work, name, functools.partial(probe.wait_indirectly, name))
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

    def issue(
        self, operator: _C10dOperator, _run: object, arguments: dict[str, Any]
    ) -> Observation:
        """Observe the call of an operator. Its span stays open if the call returns a Work."""
        recorder = self._recorder
        group = dist.ProcessGroup.unbox(arguments["process_group"])
        sent = tensors_in(arguments.get(operator.sends or ""))
        results = tensors_in(arguments.get(operator.receives or ""))
        payload = sent or results
        details = self._describe(group, arguments, payload)
        if operator.is_flat and len(sent) == len(results):
            if operator.name == "all_gather":
                sent = _place_shares(sent, results, group.rank())
            else:
                results = _place_shares(results, sent, group.rank())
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
        if device and not recorder.is_muted:
            self._progress = device_progress_of(recorder.log)
            follow_on_device = self._progress.prepare(span, device, details)

        try:
            returned = yield
        except GeneratorExit:
            span.note_exception()
            collective.end()
            raise

        boxed_work = returned[-1] if isinstance(returned, tuple) else returned
        work = None if boxed_work is None else dist.Work.unbox(boxed_work)
        if self._kept_results.are_wanted:
            collective.kept = self._kept_results.expect(
                _output_of(operator, arguments),
                work,
                is_async=collective.is_async,
                from_python=_comes_from_python(),
            )
        if follow_on_device and follow_on_device(work):
            span.outcome["queued"] = True
        if work is None:
            self._end_without_work(collective)
            return
        collective.is_on_device = not all(named.tensor.is_cpu for named in tensors_in(arguments))
        collective.is_only_queued = collective.is_on_device and group.name() != "gloo"
        self._issued[work] = self._newest = collective
        self._polled[collective] = work
        # At the level `op`, one more probe runs before the call returns.
        is_op_level = recorder.records_submodules and recorder.settings.level == "op"
        self._polls_to_skip = 2 if is_op_level else 1
        if len(self._polled) > _MAX_POLLED:
            oldest = next(iter(self._polled))
            del self._polled[oldest]

    def wait(self, work: dist.Work, /, *_args: Any, **_kwargs: Any) -> Observation:
        """Observe `Work.wait`, after which the results can be read."""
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
            results, collective.results = collective.results, []
            span.read(Role.RECEIVED, results)
            if collective.kept:
                collective.kept.copy()
        finally:
            collective.end()

    def wait_indirectly(self, how: str, work: dist.Work, /) -> Observation:
        """Observe the other ways of waiting: taking a future, or asking until the Work is done."""
        collective = self._issued.get(work)
        if collective and collective.is_async and not collective.has_indirect_wait:
            collective.has_indirect_wait = True
            span = collective.span
            details: WaitDetails = {"how": how}
            self._recorder.event(Kind.WAIT, span.subject, details, link=span.seq)
            if collective.kept and collective.is_on_device:
                collective.kept.copy_when_done(work)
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

    def _end_without_work(self, collective: _IssuedCollective) -> None:
        span = collective.span
        if collective.is_async:
            # NCCL holds it back to send several at once. The caller waits for the whole batch, on
            # a handle that we never see.
            details: WaitDetails = {"how": "batched"}
            self._recorder.event(Kind.WAIT, span.subject, details, link=span.seq)
        else:  # NCCL ran it on the caller's stream
            span.read(Role.RECEIVED, collective.results)
        collective.end()

    def _describe(
        self, group: dist.ProcessGroup, arguments: dict[str, Any], payload: list[NamedTensor]
    ) -> CollectiveDetails:
        is_monitored_barrier = "wait_all_ranks" in arguments
        details: CollectiveDetails = {
            "group": self._label(group),
            "async": arguments.get("async_op", not is_monitored_barrier),
        }
        if details["async"] and is_called_by_user(_API_MODULES):
            details["direct"] = True
        if "root_rank" in arguments:
            details["root"] = arguments["root_rank"]
        if "dst" in arguments:
            details["peer"] = arguments["dst"]
        if "src" in arguments:
            details["peer"] = arguments["src"]
        if "tag" in arguments:
            details["tag"] = arguments["tag"]
        if "reduce_op" in arguments:
            details["op"] = dist.ReduceOp.RedOpType(arguments["reduce_op"].op()).name.lower()
        if not payload:
            return details
        first = payload[0].tensor
        details["dtype"] = dtype_name(first.dtype)
        details["shape"] = list(first.shape)
        details["elements"] = sum(named.tensor.numel() for named in payload)
        details["requires_grad"] = any(named.tensor.requires_grad for named in payload)
        in_backward = self._recorder.backward is not None or inside_autograd_engine()
        if details["requires_grad"] and not in_backward:
            details["grad"] = torch.is_grad_enabled()
            details["edges"] = edges_behind(first)
            details["producer"] = type(first.grad_fn).__name__
        return details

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


def _run(operator: _C10dOperator, run: Callable[[], Any], arguments: dict[str, Any]) -> Any:
    if not stand_ins:
        return run()
    if "wait_all_ranks" in arguments:  # a monitored barrier, which returns nothing
        return None
    return stand_ins[0](_output_of(operator, arguments), run)


def _output_of(operator: _C10dOperator, arguments: dict[str, Any]) -> CollectiveOutput:
    results = tensors_in(arguments.get(operator.receives or ""), most=_MAX_KEPT_TENSORS)
    return CollectiveOutput(operator.name, results)


def _comes_from_python() -> bool:
    """Return whether Python issued this call, and not the C++ behind DDP, DTensor or compiling."""
    for frame, _ in walk_stack(sys._getframe()):
        module = str(frame.f_globals.get("__name__"))
        if not module.startswith(_DISPATCHING_MODULES):
            return module in _API_MODULES or not module.startswith("torch.")
    return False


def _place_shares(
    shares: list[NamedTensor], wholes: list[NamedTensor], rank: int
) -> list[NamedTensor]:
    """Give this rank's shares their places in the wholes, so that their sketches add up."""
    placed = []
    for share, whole in zip(shares, wholes, strict=True):
        size = share.tensor.numel()
        total = whole.tensor.numel()
        fits = (rank + 1) * size <= total
        placed.append(share._replace(placement=FlatSlice((total,), rank * size) if fits else None))
    return placed
