"""Every collective and point-to-point call, from Python, C++ or compiled code.

The caller gets the backend's own Work object, and nothing waits that would not have waited.
A result is read when its caller waits for it; completion is noticed by asking.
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
from ranktrace._tracer.torch_private.tensors import group_ranks, tap_operator

_MOST_IN_FLIGHT, _MOST_RESULTS = 64, 1 << 20
# Between a call such as `dist.all_reduce` and us lie only these.
_API_MODULES = ("torch.distributed.distributed_c10d", "torch.distributed.c10d_logger")


class _Operator(NamedTuple):
    name: str
    sends: str | None  # the arguments that hold the tensors
    receives: str | None
    is_flat: bool = False  # each rank's share lies in one tensor of all shares


_OPERATORS = {
    "allreduce_": _Operator("all_reduce", "tensors", "tensors"),
    "allreduce_coalesced_": _Operator("all_reduce", "tensors", "tensors"),
    "allgather_": _Operator("all_gather", "input_tensors", "output_tensors"),
    "_allgather_base_": _Operator("all_gather", "input_tensor", "output_tensor", True),
    "allgather_coalesced_": _Operator("all_gather", "input_list", "output_lists"),
    "allgather_into_tensor_coalesced_": _Operator("all_gather", "inputs", "outputs", True),
    "reduce_scatter_": _Operator("reduce_scatter", "input_tensors", "output_tensors"),
    "_reduce_scatter_base_": _Operator("reduce_scatter", "input_tensor", "output_tensor", True),
    "reduce_scatter_tensor_coalesced_": _Operator("reduce_scatter", "inputs", "outputs", True),
    "alltoall_": _Operator("all_to_all", "input_tensors", "output_tensors"),
    "alltoall_base_": _Operator("all_to_all", "input", "output"),
    "broadcast_": _Operator("broadcast", "tensors", "tensors"),
    "reduce_": _Operator("reduce", "tensors", "tensors"),
    "gather_": _Operator("gather", "input_tensors", "output_tensors"),
    "scatter_": _Operator("scatter", "input_tensors", "output_tensors"),
    "send": _Operator("send", "tensors", None),
    "recv_": _Operator("recv", None, "tensors"),
    "recv_any_source_": _Operator("recv", None, "tensors"),
    "barrier": _Operator("barrier", None, None),
    "monitored_barrier_": _Operator("barrier", None, None),
}

_libraries: list[torch.library.Library] = []  # a library's kernels go when it is collected
# A replay of one rank alone adds what performs each call in place of the peers.
stand_ins: list[Callable[[CollectiveOutput, Callable[[], Any]], Any]] = []


def install(recorder: Recorder) -> None:
    if not dist.is_available():
        return
    tap = _Tap(recorder)
    _libraries.append(torch.library.Library("c10d", "IMPL"))
    for name, operator in _OPERATORS.items():
        if hasattr(torch.ops.c10d, name):
            run, probe = functools.partial(_run, operator), functools.partial(tap.issue, operator)
            tap_operator(_libraries[-1], name, observed(recorder, run, probe))
    intercept(recorder, dist.Work, "wait", tap.wait)
    for name in ("get_future", "is_completed"):
        intercept(recorder, dist.Work, name, functools.partial(tap.follow, name))
    recorder.before_commit.append(tap.poll)
    recorder.on_trace_opened.append(tap.forget_devices)


def _run(operator: _Operator, run: Callable[[], Any], arguments: dict[str, Any]) -> Any:
    if not stand_ins:
        return run()
    is_monitored = "wait_all_ranks" in arguments  # a barrier that returns nothing
    return None if is_monitored else stand_ins[0](_exchange(operator, arguments), run)


def _exchange(operator: _Operator, arguments: dict[str, Any]) -> CollectiveOutput:
    results = tensors_in(arguments.get(operator.receives or ""), most=_MOST_RESULTS)
    return CollectiveOutput(operator.name, results)


def _comes_from_python() -> bool:
    """Rather than from the C++ behind DDP, DTensor or compiled code."""
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in walk_stack(sys._getframe()))
    ours = ("ranktrace.", "torch._ops")
    caller = next((name for name in modules if not name.startswith(ours)), "torch.")
    return caller in _API_MODULES or not caller.startswith("torch.")


@dataclass(eq=False)
class _Flight:
    """A collective that was issued. It lives as long as its Work, which holds its tensors too."""

    span: Span
    results: list[NamedTensor]
    is_async: bool
    has_ended: bool = False
    is_followed: bool = False
    is_on_device: bool = False
    is_only_queued: bool = False  # when its call and its `wait` return
    delivery: KeptResult | None = None  # if its results are kept

    def end(self) -> None:
        if not self.has_ended:
            self.has_ended = True
            self.span.end()


class _Tap:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._flights: IdentityMap[dist.Work, _Flight] = IdentityMap()
        self._unfinished: dict[_Flight, dist.Work] = {}
        self._newest: _Flight | None = None
        self._reprieves = 0
        self._group_labels: IdentityMap[dist.ProcessGroup, str] = IdentityMap()
        self._deliveries = KeptResults(recorder)
        self._completions: DeviceProgress | None = None

    def issue(self, operator: _Operator, _run: object, arguments: dict[str, Any]) -> Observation:
        recorder = self._recorder
        group = dist.ProcessGroup.unbox(arguments["process_group"])
        sent, results = (tensors_in(arguments.get(name or "")) for name in operator[1:3])
        details = self._describe(group, arguments, sent or results)
        if operator.is_flat and len(sent) == len(results):
            if operator.name == "all_gather":
                sent = _placed(sent, results, group.rank())
            else:
                results = _placed(results, sent, group.rank())
        is_root = details.get("root") == group.rank()
        span = recorder.span(Kind.COLLECTIVE, operator.name, details)
        # What others hold before a broadcast, or after a reduce, is scratch memory.
        span.read(Role.SENT, sent if is_root or operator.name != "broadcast" else [])
        flight = _Flight(
            span, results if is_root or operator.name != "reduce" else [], details["async"]
        )
        passage = None
        if (device := queueing_device(group, sent or results)) and not recorder.is_muted:
            self._completions = device_progress_of(recorder.log)
            passage = self._completions.prepare(span, device, details)
        try:
            returned = yield
        except GeneratorExit:
            span.outcome["raised"] = recorder.thread.raised
            flight.end()
            raise
        boxed = returned[-1] if isinstance(returned, tuple) else returned
        work = None if boxed is None else dist.Work.unbox(boxed)
        if self._deliveries.are_wanted:
            how = {"is_async": flight.is_async, "from_python": _comes_from_python()}
            flight.delivery = self._deliveries.expect(_exchange(operator, arguments), work, **how)
        if passage and passage(work):
            span.outcome["queued"] = True
        if work is None:
            # NCCL ran it on the caller's stream, or holds it back to send several at once.
            span.read(Role.RECEIVED, [] if flight.is_async else flight.results)
            if flight.is_async:  # the caller waits for the whole batch, on a handle we never see
                recorder.event(Kind.WAIT, span.subject, {"how": "batched"}, link=span.seq)
            flight.end()
            return
        flight.is_on_device = not all(named.tensor.is_cpu for named in tensors_in(arguments))
        flight.is_only_queued = flight.is_on_device and group.name() != "gloo"
        self._flights[work] = self._newest = flight
        self._unfinished[flight] = work
        # At the level `op`, one more probe runs before the call returns.
        self._reprieves = (
            2 if recorder.records_submodules and recorder.settings.level == "op" else 1
        )
        if len(self._unfinished) > _MOST_IN_FLIGHT:
            del self._unfinished[next(iter(self._unfinished))]

    def wait(self, work: dist.Work, /, *_args: Any, **_kwargs: Any) -> Observation:
        if (flight := self._flights.get(work)) is None:
            return
        recorder, span = self._recorder, flight.span
        self._unfinished.pop(flight, None)
        if flight.is_async:
            recorder.event(Kind.WAIT, span.subject, link=span.seq)
        try:
            yield
        except GeneratorExit:
            span.outcome["raised"] = recorder.thread.raised
            raise
        else:
            results, flight.results = flight.results, []
            span.read(Role.RECEIVED, results)
            if flight.delivery:
                flight.delivery.take()
        finally:
            flight.end()

    def follow(self, how: str, work: dist.Work, /) -> Observation:
        """The other ways of minding a collective: a future, or asking until it is done."""
        if (flight := self._flights.get(work)) and flight.is_async and not flight.is_followed:
            flight.is_followed = True
            self._recorder.event(Kind.WAIT, flight.span.subject, {"how": how}, link=flight.span.seq)
            if flight.delivery and flight.is_on_device:
                flight.delivery.follow(work)
        yield from ()

    def forget_devices(self) -> None:
        self._completions = None

    def poll(self) -> None:
        """End those that C++ code waits for, or nobody."""
        if self._completions:
            self._completions.poll()
        # The newest is spared: its caller has yet to receive the very object that we hold.
        newest, self._reprieves = self._newest, self._reprieves - 1
        self._newest = newest if self._reprieves > 0 else None
        for flight, work in list(self._unfinished.items()):
            # A device's are let go at once: they hold its memory, and asking may spoil a capture.
            if flight is not newest and (flight.is_only_queued or work.is_completed()):
                self._unfinished.pop(flight, None)
                flight.end()

    def _describe(
        self, group: dist.ProcessGroup, arguments: dict[str, Any], payload: list[NamedTensor]
    ) -> dict[str, Any]:
        details: dict[str, Any] = {
            "group": self._label(group),
            "async": arguments.get("async_op", "wait_all_ranks" not in arguments),
        }
        if details["async"] and is_called_by_user(_API_MODULES):
            details["direct"] = True
        for name, key in (("root_rank", "root"), ("dst", "peer"), ("src", "peer"), ("tag", "tag")):
            if name in arguments:
                details[key] = arguments[name]
        if "reduce_op" in arguments:
            details["op"] = dist.ReduceOp.RedOpType(arguments["reduce_op"].op()).name.lower()
        if payload:
            details["dtype"] = dtype_name(payload[0].tensor.dtype)
            details["shape"] = list(payload[0].tensor.shape)
            details["elements"] = sum(named.tensor.numel() for named in payload)
            details["requires_grad"] = any(named.tensor.requires_grad for named in payload)
            if details["requires_grad"] and not self._recorder.backward:
                details["grad"] = torch.is_grad_enabled()
                details["edges"] = edges_behind(payload[0].tensor)
                details["producer"] = type(payload[0].tensor.grad_fn).__name__
        return details

    def _label(self, group: dist.ProcessGroup) -> str:
        """torch's name for the group, which all its ranks share, and which a new world reuses."""
        recorder = self._recorder
        if (label := self._group_labels.get(group)) is None:
            if not group_ranks(group):
                return ""
            label = self._group_labels[group] = recorder.labels.fresh(group.group_name)
        if recorder.is_first_time((Note.GROUP, label)):
            recorder.log.note(
                Note.GROUP + label, {"ranks": group_ranks(group), "backend": group.name()}
            )
        return label


def _placed(shares: list[NamedTensor], wholes: list[NamedTensor], rank: int) -> list[NamedTensor]:
    """So that the shares' sketches add up to the whole's."""
    placed = []
    for share, whole in zip(shares, wholes, strict=True):
        size, total = share.tensor.numel(), whole.tensor.numel()
        fits = (rank + 1) * size <= total
        placed.append(share._replace(placement=FlatSlice((total,), rank * size) if fits else None))
    return placed
