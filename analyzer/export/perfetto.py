"""A run in the Trace Event Format, which ui.perfetto.dev opens: one process for each rank."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from ranktrace._analyzer.check.finding import Finding
from ranktrace._analyzer.export.selection import ExportSelection
from ranktrace._analyzer.report.content.describe import describe_event, is_metadata_event
from ranktrace._analyzer.report.json import Json
from ranktrace._analyzer.report.links import collective_numbers
from ranktrace._analyzer.report.text.terminal import format_location
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.output_file import atomic_output
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.training.step_metrics import StepMetrics, all_step_metrics, measure_updates
from ranktrace._analyzer.words import span_of_ranks
from ranktrace._tracer.format.vocabulary import Kind

_COUNTERS = ("gradient_norm", "gradient_norm_before_clipping", "update_ratio", "loss_scale")
# These overlap other calls without nesting in them, and slices of one track must nest.
_APART: dict[str, str] = {
    Kind.COLLECTIVE: "collectives",
    Kind.NO_SYNC: "no_sync",
    Kind.PAUSE: "paused",
}
_STEPS, _FINDINGS = "steps", "findings"


def write_timeline(chosen: ExportSelection, findings: Sequence[Finding], path: Path) -> int:
    """Returns the number of calls."""
    calls = 0
    with atomic_output(path, chosen.run.path, "timeline.json") as file:
        file.write(b'{"displayTimeUnit":"ms","traceEvents":[\n')
        for index, entry in enumerate(_Timeline(chosen, findings).entries()):
            text = json.dumps(entry, separators=(",", ":"), allow_nan=False, ensure_ascii=False)
            file.write(b",\n" * bool(index) + text.encode(errors="replace"))
            calls += "event" in entry.get("args", ())
        file.write(b"\n]}\n")
    return calls


def _counters(
    rank: Rank, step: Step, whole: StepMetrics, first_optimizers: dict[int, str]
) -> dict[str, float | None]:
    """Each further optimizer of a segment has counters of its own, such as `loss of Adam#2`."""
    counters = {name: getattr(whole, name) for name in _COUNTERS}
    for measured in measure_updates(rank, step):
        own, suffix = measured.figures, ""
        if own.optimizer and own.optimizer != first_optimizers[step.segment]:
            suffix = f" of {own.optimizer}"
        counters.setdefault(f"loss{suffix}", own.loss)
        counters.setdefault(f"learning_rate{suffix}", own.learning_rate)
    return counters


class _Tracks:
    """Gives each slice of one rank, in the order of their beginnings, a track where it nests."""

    def __init__(self, first_id: int) -> None:
        self.names: dict[int, str] = {}
        self._first_id = first_id
        self._open: dict[str, dict[int, list[int]]] = defaultdict(dict)  # the ends of open slices

    def place(self, name: str, start: int, end: int, nests: bool = True) -> int:
        for track, ends in self._open[name].items():
            while ends and ends[-1] <= start:
                ends.pop()
            if not ends or (nests and end <= ends[-1]):
                ends.append(end)
                return track
        track = self._first_id + len(self.names)
        self.names[track], self._open[name][track] = name, [end]
        return track


class _Timeline:
    def __init__(self, chosen: ExportSelection, findings: Sequence[Finding]) -> None:
        self._chosen, self._run, self._findings = chosen, chosen.run, findings
        starts = [rank.events[0].start_ns for rank in chosen.ranks if rank.events]
        self._origin = min(starts, default=0)
        self._meetings = collective_numbers(chosen.run)

    def entries(self) -> Iterator[Json]:
        first_track = max(self._run.ranks) + 2  # a track with a process's number is its main one
        for rank in self._chosen.ranks:
            tracks, process = _Tracks(first_track), {"pid": rank.number + 1}  # 0 is the kernel's
            title = f"rank {rank.number} on {rank.process.get('host', 'an unknown host')}"
            yield process | {"ph": "M", "name": "process_name", "args": {"name": title}}
            yield from (process | entry for entry in self._of_rank(rank, tracks))
            for track, name in tracks.names.items():
                yield process | {
                    "ph": "M",
                    "name": "thread_name",
                    "tid": track,
                    "args": {"name": name},
                }
            first_track += len(tracks.names)

    def _of_rank(self, rank: Rank, tracks: _Tracks) -> Iterator[Json]:
        last_seen = max((e.end_ns or e.start_ns for e in rank.events), default=0)
        if not rank.exit:
            last_seen = max(last_seen, int(rank.last_alive * 1e9))
        first_optimizers: dict[int, str] = {}
        for step, measured in zip(rank.steps, all_step_metrics(self._run, rank), strict=True):
            if measured.optimizer:
                first_optimizers.setdefault(step.segment, measured.optimizer)
            if not (self._chosen.covers(step.number) and step.events):
                continue
            start = step.events[0].start_ns
            end = max((step.last and step.last.end_ns) or last_seen, start)
            title = (
                f"step {step.number}"
                if step.last
                else f"after the last update (step {step.number})"
            )
            yield self._slice(title, start, end, tracks.place(_STEPS, start, end, nests=False))
            yield from self._marks(rank, step, tracks, end)
            for name, value in _counters(rank, step, measured, first_optimizers).items():
                if value is not None and math.isfinite(value):
                    yield {"ph": "C", "name": name, "ts": self._time(start), "args": {"": value}}
            for event in step.events:
                if not is_metadata_event(event):
                    yield self._call(event, tracks, last_seen)

    def _marks(self, rank: Rank, step: Step, tracks: _Tracks, end: int) -> Iterator[Json]:
        start = step.events[0].start_ns
        for each in self._findings:
            if each.step == step.number and rank.number in each.ranks:
                facts = {"message": each.message, "fix": each.remedy}
                facts |= {"ranks": span_of_ranks(each.ranks)}
                facts |= (
                    {"line": format_location(self._run, each.sites[0].location)}
                    if each.sites
                    else {}
                )
                track = tracks.place(_FINDINGS, start, end)
                title = f"{each.severity}: {each.rule}"
                yield self._slice(title, start, end, track) | {"cat": "finding", "args": facts}

    def _call(self, event: Event, tracks: _Tracks, last_seen: int) -> Json:
        start = event.start_ns
        end = max(last_seen if event.end_ns is None else event.end_ns, start)
        facts: Json = {"event": event.seq, "step": event.step}
        facts |= {"what": what} if (what := describe_event(event)) else {}
        for at in event.stack[:1]:
            facts |= {"line": format_location(self._run, at), "source": self._run.source_line(at)}
        if event in self._meetings:
            facts["collective"] = self._meetings[event]
        apart = _APART.get(event.kind)
        name = apart or (f"calls, thread {event.thread}" if event.thread else "calls")
        track = tracks.place(name, start, end, nests=not apart)
        return self._slice(event.name, start, end, track) | {"cat": event.kind, "args": facts}

    def _slice(self, name: str, start: int, end: int, track: int) -> Json:
        extent = {"ph": "X", "dur": (end - start) / 1000} if end > start else {"ph": "i", "s": "t"}
        return {"name": name, "tid": track, "ts": self._time(start), **extent}

    def _time(self, nanoseconds: int) -> float:
        return max(nanoseconds - self._origin, 0) / 1000
