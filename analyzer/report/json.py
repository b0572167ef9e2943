"""What `--format json` prints. docs/commands.md and docs/diff.md list the keys, which stay."""

import json
import math
from collections.abc import Iterable, Sequence
from typing import Any

from ranktrace._analyzer.check.engine import CheckResult
from ranktrace._analyzer.check.finding import Finding
from ranktrace._analyzer.diff.result import DiffResult, Divergence
from ranktrace._analyzer.diff.sections import AbnormalEnd, CallHunk
from ranktrace._analyzer.diff.tolerance import DiffTolerance
from ranktrace._analyzer.distributed.parameter_placement import (
    ParameterPlacement,
    parameter_placements,
)
from ranktrace._analyzer.report.content.describe import describe_divergence, describe_event
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.stored import stored_steps
from ranktrace._analyzer.trace.tensor_names import TensorHistoryEntry
from ranktrace._analyzer.training.models import model_summaries
from ranktrace._analyzer.training.step_metrics import segment_starts
from ranktrace._tracer.format.reading.reader import Location
from ranktrace._tracer.format.vocabulary import Kind

Json = dict[str, Any]


def dump_json(value: Json, indent: int | None = 2) -> str:
    """NaN and the infinities, which JSON lacks, become null."""
    try:
        return json.dumps(value, indent=indent, allow_nan=False)
    except ValueError:
        return json.dumps(_finite(value), indent=indent, allow_nan=False)


def run_json(run: Run, ranks: Sequence[Rank], step: int | None, with_parameters: bool) -> Json:
    failure = run.first_exception
    result = {
        "run": str(run.path),
        "steps": run.step_count,
        "ranks": list(run.ranks),
        "status": str(run.status),
        "attempt": run.attempt,
        "command": run.launches[0].command if run.launches else None,
        "models": [
            {
                "name": model.name,
                "variable": model.variable,
                "parameters": model.parameters,
                "replicas": model.replicas,
            }
            for model in model_summaries(ranks[0])
        ],
        "segments": segment_starts(ranks[0]),
        "exception": failure and _exception(run, *failure),
        "level": ranks[0].settings.level,
        "stored": stored_steps(ranks[0])._asdict(),
        "warnings": run.warnings,
    }
    if with_parameters:
        result["parameters"] = [
            _parameter(r, each) for r in ranks for each in parameter_placements(run, r)
        ]
    if step is not None:
        present = [rank for rank in ranks if step <= rank.step_count]
        events = [_event(run, rank, event) for rank in present for event in rank.steps[step].events]
        result |= {"step": step, "events": events}
    return result


def history_json(run: Run, appearances: Sequence[TensorHistoryEntry]) -> list[Json]:
    return [
        {
            "rank": rank,
            "step": event.step,
            "event": event.seq,
            "role": role,
            "model": model,
            "name": name,
            **(tensor.layout or {}),
            "hash": f"{tensor.hash:016x}",
            **{key: tensor.fingerprint[key].item() for key in ("norm", "max_abs", "nonfinite")},
            "value": tensor.value,
            "locations": locations_json(run, event.stack[:1]),
        }
        for rank, event, role, model, name, tensor in appearances
    ]


def verdict_json(run: Run, verdict: CheckResult) -> Json:
    return {
        "findings": [finding_json(run, finding) for finding in verdict.findings],
        "skipped": [skipped._asdict() for skipped in verdict.skipped],
        "applied": verdict.applied,
        "ignored": verdict.ignored,
        "warnings": run.warnings,
    }


def finding_json(run: Run, finding: Finding) -> Json:
    return {
        "rule": finding.rule,
        "category": str(finding.category),
        "severity": str(finding.severity),
        "step": finding.step,
        "ranks": list(finding.ranks),
        "blame": list(finding.blame),
        "tensors": list(finding.tensors),
        "message": finding.message,
        "consequence": finding.consequence,
        "effects": [finding_json(run, effect) for effect in finding.effects],
        "remedy": finding.remedy,
        "locations": locations_json(run, (site.location for site in finding.sites)),
    }


def comparison_json(run: Run, comparison: DiffResult) -> Json:
    first = None
    if divergence := comparison.first:
        first = divergence_json(run, comparison, divergence) | _explanation(comparison, divergence)
    elif comparison.stop:
        first = _stop_json(comparison.stop)
    return {
        "equal": comparison.equal,
        "first": first,
        "later": [divergence_json(run, comparison, each) for each in comparison.later],
        "growth": [growth._asdict() for growth in comparison.growth],
        "compared": dict(comparison.compared),
        "notes": comparison.notes,
        "warnings": list(dict.fromkeys(each for side in comparison.runs for each in side.warnings)),
        **_sections(comparison),
    }


def divergence_json(run: Run, comparison: DiffResult, divergence: Divergence) -> Json:
    return {
        "step": divergence.step,
        "rank": divergence.rank,
        "kind": divergence.kind,
        "name": divergence.name,
        "distance": divergence.distance,
        "message": describe_divergence(comparison, divergence),
        "locations": locations_json(comparison.run_of(divergence) or run, divergence.site.stack),
    }


def _stop_json(stop: AbnormalEnd) -> Json:
    """With all the keys of a first divergence, since it takes that place."""
    return {
        "step": stop.step,
        "rank": stop.rank,
        "kind": "ending",
        "name": stop.side,
        "distance": math.nan,
        "message": f"{stop.summary}. {stop.detail}",
        "locations": locations_json(stop.run, stop.lines),
        "tensors": [],
        "origin": None,
        "module": None,
        "op": None,
        "groups": [],
        "blame": [],
        "remarks": [],
        "estimated": False,
        "elements": None,
    }


def locations_json(run: Run, locations: Iterable[Location]) -> list[Json]:
    return [{"file": run.short_path(at.file), "line": at.line} for at in locations]


def _sections(comparison: DiffResult) -> Json:
    tolerance, resume = comparison.tolerance, comparison.resume
    return {
        "sides": list(comparison.sides),
        "tolerance": None if tolerance.is_exact else _tolerance(tolerance),
        "setup": [setting._asdict() for setting in comparison.setup],
        "rates": [{"step": step, **rates._asdict()} for step, rates in comparison.rates.items()],
        "order": [_hunk(comparison, hunk) for hunk in comparison.order],
        "expected": [expected._asdict() for expected in comparison.expected],
        "resume": resume and resume._asdict() | {"parts": [p._asdict() for p in resume.parts]},
    }


def _explanation(comparison: DiffResult, first: Divergence) -> Json:
    exact = comparison.elements
    names = list(first.tensors.tensors) if first.tensors else []
    explanation = {
        "tensors": comparison.carried if first.kind == "collective" else names,
        "origin": comparison.origin,
        "module": comparison.module,
        "op": first.event.subject if first.event.kind == Kind.OP else None,
        "groups": comparison.groups,
        "blame": comparison.blame,
        "remarks": comparison.remarks,
        "estimated": bool(first.tensors) and not exact,
        "elements": exact and exact._asdict() | {"largest": [e._asdict() for e in exact.largest]},
    }
    return explanation | ({"distance": exact.distance} if exact else {})


def _tolerance(tolerance: DiffTolerance) -> Json:
    return {
        "source": "rtol" if tolerance.rtol else "noise" if tolerance.noise else "default",
        "precision": tolerance.precision,
        "initial": tolerance.limit(0),
        "description": tolerance.describe(),
    }


def _hunk(comparison: DiffResult, hunk: CallHunk) -> Json:
    calls = [
        {
            "change": edit.change,
            "kind": edit.event.kind,
            "name": edit.event.name,
            "locations": locations_json(comparison.runs[edit.side], edit.event.stack),
        }
        for edit in hunk.edits
    ]
    return {"ranks": hunk.ranks, "steps": hunk.steps, "calls": calls}


def _exception(run: Run, rank: Rank, exception: Event) -> Json:
    return {
        "rank": rank.number,
        "step": exception.step,
        "type": exception.subject,
        "message": exception.details["message"],
        "locations": locations_json(run, exception.stack),
    }


def _parameter(rank: Rank, parameter: ParameterPlacement) -> Json:
    return {
        "rank": rank.number,
        "model": parameter.model,
        "name": parameter.name,
        **parameter.layout,
        "whole_shape": parameter.whole_shape,
        "replicas": parameter.replicas,
        "inferred": parameter.is_inferred,
    }


def _event(run: Run, rank: Rank, event: Event) -> Json:
    return {
        "rank": rank.number,
        "seq": event.seq,
        "parent": event.parent and event.parent.seq,
        "kind": event.kind,
        "subject": event.subject,
        "description": describe_event(event),
        "seconds": event.seconds,
        "locations": locations_json(run, event.stack),
    }


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
