"""Writes a run in Chrome's Trace Event Format, which ui.perfetto.dev opens.

Each rank is a process. Its steps, findings and calls are slices on tracks, which the format calls
threads, and its loss and other metrics are counters. In an entry, `ph` gives the type: "X" for a
slice, "i" for an instant, "C" for a counter's value and "M" for a name. Times are in microseconds.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from ranktrace._analyzer.check.finding import Finding
from ranktrace._analyzer.export.selection import ExportSelection
from ranktrace._analyzer.report.content.events import (
    collective_numbers,
    describe_event,
    is_metadata_event,
)
from ranktrace._analyzer.report.content.source import format_location
from ranktrace._analyzer.report.json import Json
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.output_file import atomic_output
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.training.step_metrics import StepMetrics, all_step_metrics, measure_updates
from ranktrace._analyzer.words import span_of_ranks
from ranktrace._tracer.format.vocabulary import Kind

_STEP_COUNTERS = ("gradient_norm", "gradient_norm_before_clipping", "update_ratio", "loss_scale")
# Slices on one track must nest. These overlap other calls without nesting, so they get their own.
_SEPARATE_TRACKS: dict[str, str] = {
    Kind.COLLECTIVE: "collectives",
    Kind.NO_SYNC: "no_sync",
    Kind.PAUSE: "paused",
}


def write_timeline(selection: ExportSelection, findings: Sequence[Finding], path: Path) -> int:
    """Write the selected ranks and steps to `path`, and return the number of calls written."""
    calls = 0
    with atomic_output(path, selection.run.path, "timeline.json") as file:
        file.write(b'{"displayTimeUnit":"ms","traceEvents":[\n')
        for index, entry in enumerate(_entries(selection, findings)):
            if index:
                file.write(b",\n")
            text = json.dumps(entry, separators=(",", ":"), allow_nan=False, ensure_ascii=False)
            file.write(text.encode(errors="replace"))
            if "event" in entry.get("args", ()):
                calls += 1
        file.write(b"\n]}\n")
    return calls


def _entries(selection: ExportSelection, findings: Sequence[Finding]) -> Iterator[Json]:
    origin_ns = min((rank.events[0].start_ns for rank in selection.ranks if rank.events), default=0)
    # Track ids begin above all process ids, since a track with its process's id is its main one.
    next_track = max(selection.run.ranks) + 2
    for rank in selection.ranks:
        process = {"pid": rank.number + 1}  # 0 is the kernel's
        title = f"rank {rank.number} on {rank.process.get('host', 'an unknown host')}"
        yield process | {"ph": "M", "name": "process_name", "args": {"name": title}}
        tracks = _TrackAllocator(next_track)
        for entry in _RankTimeline(selection, rank, findings, tracks, origin_ns).entries():
            yield process | entry
        for track, name in tracks.names.items():
            yield process | {"ph": "M", "name": "thread_name", "tid": track, "args": {"name": name}}
        next_track += len(tracks.names)


class _TrackAllocator:
    """Puts one rank's slices on tracks, and opens another track where a slice would not nest."""

    def __init__(self, first_id: int) -> None:
        self.names: dict[int, str] = {}  # by track
        self._first_id = first_id
        # By name and track, the ends of the slices that are still open, from outer to inner.
        self._open_ends: dict[str, dict[int, list[int]]] = defaultdict(dict)

    def allocate(self, name: str, start: int, end: int, may_nest: bool = True) -> int:
        """Return a track of that name for a slice. Slices must come in order of their starts."""
        for track, ends in self._open_ends[name].items():
            while ends and ends[-1] <= start:
                ends.pop()
            if not ends or (may_nest and end <= ends[-1]):
                ends.append(end)
                return track
        track = self._first_id + len(self.names)
        self.names[track] = name
        self._open_ends[name][track] = [end]
        return track


class _RankTimeline:
    """Makes the slices and counters of one rank."""

    def __init__(
        self,
        selection: ExportSelection,
        rank: Rank,
        findings: Sequence[Finding],
        tracks: _TrackAllocator,
        origin_ns: int,
    ) -> None:
        self._selection = selection
        self._run = selection.run
        self._rank = rank
        self._findings = [finding for finding in findings if rank.number in finding.ranks]
        self._tracks = tracks
        self._origin_ns = origin_ns
        self._collective_numbers = collective_numbers(selection.run)
        # Calls and steps that never ended are drawn up to this time.
        self._last_seen_ns = max((e.end_ns or e.start_ns for e in rank.events), default=0)
        if not rank.exit:
            self._last_seen_ns = max(self._last_seen_ns, int(rank.last_alive * 1e9))

    def entries(self) -> Iterator[Json]:
        first_optimizers: dict[int, str] = {}  # by segment
        all_metrics = all_step_metrics(self._run, self._rank)
        for step, metrics in zip(self._rank.steps, all_metrics, strict=True):
            if metrics.optimizer:
                first_optimizers.setdefault(step.segment, metrics.optimizer)
            if not self._selection.covers(step.number) or not step.events:
                continue
            yield from self._step_and_findings(step)
            yield from self._counters(step, metrics, first_optimizers.get(step.segment))
            for event in step.events:
                if not is_metadata_event(event):
                    yield self._call(event)

    def _step_and_findings(self, step: Step) -> Iterator[Json]:
        start = step.events[0].start_ns
        end = step.last.end_ns if step.last and step.last.end_ns else self._last_seen_ns
        end = max(end, start)
        title = f"step {step.number}"
        if not step.last:
            title = f"after the last update ({title})"
        track = self._tracks.allocate("steps", start, end, may_nest=False)
        yield self._slice(title, start, end, track)
        for finding in self._findings:
            if finding.step == step.number:
                yield self._finding(finding, start, end)

    def _finding(self, finding: Finding, start: int, end: int) -> Json:
        args = {
            "message": finding.message,
            "fix": finding.remedy,
            "ranks": span_of_ranks(finding.ranks),
        }
        if finding.sites:
            args["line"] = format_location(self._run, finding.sites[0].location)
        track = self._tracks.allocate("findings", start, end)
        title = f"{finding.severity}: {finding.rule}"
        return self._slice(title, start, end, track) | {"cat": "finding", "args": args}

    def _counters(
        self, step: Step, metrics: StepMetrics, first_optimizer: str | None
    ) -> Iterator[Json]:
        """Each further optimizer of a segment has counters of its own, such as `loss of Adam#2`."""
        values = {name: getattr(metrics, name) for name in _STEP_COUNTERS}
        for measured in measure_updates(self._rank, step):
            optimizer = measured.metrics.optimizer
            suffix = f" of {optimizer}" if optimizer and optimizer != first_optimizer else ""
            values.setdefault(f"loss{suffix}", measured.metrics.loss)
            values.setdefault(f"learning_rate{suffix}", measured.metrics.learning_rate)
        timestamp = self._timestamp(step.events[0].start_ns)
        for name, value in values.items():
            if value is not None and math.isfinite(value):
                yield {"ph": "C", "name": name, "ts": timestamp, "args": {"": value}}

    def _call(self, event: Event) -> Json:
        args: Json = {"event": event.seq, "step": event.step}
        if remarks := describe_event(event):
            args["what"] = remarks
        if event.stack:
            args["line"] = format_location(self._run, event.stack[0])
            args["source"] = self._run.source_line(event.stack[0])
        if event in self._collective_numbers:
            args["collective"] = self._collective_numbers[event]

        start = event.start_ns
        end = max(self._last_seen_ns if event.end_ns is None else event.end_ns, start)
        if event.kind in _SEPARATE_TRACKS:
            track = self._tracks.allocate(_SEPARATE_TRACKS[event.kind], start, end, may_nest=False)
        else:
            track_name = f"calls, thread {event.thread}" if event.thread else "calls"
            track = self._tracks.allocate(track_name, start, end)
        return self._slice(event.name, start, end, track) | {"cat": event.kind, "args": args}

    def _slice(self, name: str, start: int, end: int, track: int) -> Json:
        entry = {"name": name, "tid": track, "ts": self._timestamp(start)}
        if end > start:
            return entry | {"ph": "X", "dur": (end - start) / 1000}
        return entry | {"ph": "i", "s": "t"}  # an instant, whose scope is its track

    def _timestamp(self, nanoseconds: int) -> float:
        return max(nanoseconds - self._origin_ns, 0) / 1000
