"""Builds the objects that `trace show`, `check` and `diff` print with `--format json`.

Users' scripts read these keys, so they must stay. docs/commands.md and docs/diff.md list them. The
Python API and `trace replay` build their answers from the same functions.
"""

import json
import math
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

from ranktrace._analyzer.check.attempts import CheckedAttempt, attempt_warnings, sorted_by_attempt
from ranktrace._analyzer.check.engine import CheckResult
from ranktrace._analyzer.check.finding import Finding, Severity
from ranktrace._analyzer.compare.divergence import Divergence
from ranktrace._analyzer.diff.result import DiffResult
from ranktrace._analyzer.diff.sections import AbnormalEnd, CallEdit, CallHunk, ResumeSummary
from ranktrace._analyzer.diff.tolerance import DiffTolerance
from ranktrace._analyzer.distributed.parameter_placement import (
    ParameterPlacement,
    parameter_placements,
)
from ranktrace._analyzer.report.content.comparison import describe_divergence
from ranktrace._analyzer.report.content.events import describe_event
from ranktrace._analyzer.report.content.tensor_history import TensorHistoryEntry
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.stored import stored_steps
from ranktrace._analyzer.training.models import ModelSummary, model_summaries
from ranktrace._analyzer.training.step_metrics import segment_starts
from ranktrace._tracer.format.locations import Location
from ranktrace._tracer.format.vocabulary import Kind

Json = dict[str, Any]


def dump_json(value: Json, indent: int | None = 2) -> str:
    """Return `value` as strict JSON. NaN and the infinities, which JSON lacks, become null."""
    try:
        return json.dumps(value, indent=indent, allow_nan=False)
    except ValueError:
        return json.dumps(_without_non_finite(value), indent=indent, allow_nan=False)


def _without_non_finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_non_finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def locations_json(run: Run, locations: Iterable[Location]) -> list[Json]:
    """Return the file and line of each location."""
    return [{"file": run.short_path(each.file), "line": each.line} for each in locations]


# trace show


def run_json(run: Run, ranks: Sequence[Rank], step: int | None, with_parameters: bool) -> Json:
    """Return a run's summary, with the parameters and the events of `step` on `ranks` if asked."""
    first_rank = ranks[0]
    result: Json = {
        "run": str(run.path),
        "steps": run.step_count,
        "ranks": list(run.ranks),
        "status": str(run.status),
        "attempt": run.attempt,
        "command": run.launches[0].command if run.launches else None,
        "models": [_model_json(model) for model in model_summaries(first_rank)],
        "segments": segment_starts(first_rank),
        "exception": _exception_json(run),
        "level": first_rank.settings.level,
        "stored": stored_steps(first_rank)._asdict(),
        "warnings": run.warnings,
    }
    if with_parameters:
        result["parameters"] = []
        for rank in ranks:
            placements = parameter_placements(run, rank)
            result["parameters"] += [_parameter_json(rank, each) for each in placements]
    if step is not None:
        result["step"] = step
        result["events"] = []
        for rank in ranks:
            if step <= rank.step_count:
                result["events"] += [_event_json(run, rank, e) for e in rank.steps[step].events]
    return result


def history_entry_json(run: Run, entry: TensorHistoryEntry) -> Json:
    """Return one fingerprint of the tensor that `--tensor` names."""
    tensor = entry.tensor
    return {
        "rank": entry.rank,
        "step": entry.event.step,
        "event": entry.event.seq,
        "role": entry.role,
        "model": entry.model,
        "name": entry.name,
        **(tensor.layout or {}),
        "hash": f"{tensor.hash:016x}",
        "norm": tensor.fingerprint["norm"].item(),
        "max_abs": tensor.fingerprint["max_abs"].item(),
        "nonfinite": tensor.fingerprint["nonfinite"].item(),
        "value": tensor.value,
        "locations": locations_json(run, entry.event.stack[:1]),
    }


def _model_json(model: ModelSummary) -> Json:
    return {
        "name": model.name,
        "variable": model.variable,
        "parameters": model.parameters,
        "replicas": model.replicas,
    }


def _exception_json(run: Run) -> Json | None:
    if not run.first_exception:
        return None
    rank, exception = run.first_exception
    return {
        "rank": rank.number,
        "step": exception.step,
        "type": exception.subject,
        "message": exception.details["message"],
        "locations": locations_json(run, exception.stack),
    }


def _parameter_json(rank: Rank, parameter: ParameterPlacement) -> Json:
    return {
        "rank": rank.number,
        "model": parameter.model,
        "name": parameter.name,
        **parameter.layout,
        "whole_shape": parameter.whole_shape,
        "replicas": parameter.replicas,
        "inferred": parameter.is_inferred,
    }


def _event_json(run: Run, rank: Rank, event: Event) -> Json:
    return {
        "rank": rank.number,
        "seq": event.seq,
        "parent": event.parent.seq if event.parent else None,
        "kind": event.kind,
        "subject": event.subject,
        "description": describe_event(event),
        "seconds": event.seconds,
        "locations": locations_json(run, event.stack),
    }


# trace check


def check_json(attempts: Sequence[CheckedAttempt]) -> Json:
    """Return the findings of all attempts, the gravest first. The default attempt comes first.

    `applied` and `skipped` are the default attempt's. Each attempt also has its own.
    """
    findings: list[Json] = []
    withheld: list[Json] = []
    summaries = []
    for run, result in sorted_by_attempt(attempts):
        findings += [_attempt_finding_json(run, finding) for finding in result.findings]
        withheld += [_attempt_finding_json(run, finding) for finding in result.withheld]
        summaries.append(_attempt_json(run, result))
    findings.sort(key=lambda finding: list(Severity).index(finding["severity"]))
    default = attempts[0].verdict
    return {
        "findings": findings,
        "skipped": [skipped._asdict() for skipped in default.skipped],
        "applied": default.applied,
        "ignored": sum(result.ignored for _, result in attempts),
        "warnings": attempt_warnings(attempts),
        "withheld": withheld,
        "attempts": summaries,
    }


def finding_json(run: Run, finding: Finding) -> Json:
    """Return one finding, with the findings that it explains under `effects`."""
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


def _attempt_finding_json(run: Run, finding: Finding) -> Json:
    """Return a finding in which it and its effects name their attempt."""
    effects = [_attempt_finding_json(run, effect) for effect in finding.effects]
    return finding_json(run, finding) | {"attempt": run.attempt, "effects": effects}


def _attempt_json(run: Run, result: CheckResult) -> Json:
    return {
        "attempt": run.attempt,
        "status": str(run.status),
        "steps": run.step_count,
        "ranks": list(run.ranks),
        "skipped": [skipped._asdict() for skipped in result.skipped],
        "applied": result.applied,
        "ignored": result.ignored,
        "warnings": run.warnings,
    }


# trace diff


def comparison_json(run: Run, diff: DiffResult) -> Json:
    """Return a whole diff. Paths are relative to `run` unless they belong to the other side."""
    first = None
    if diff.first:
        first = _first_divergence_json(run, diff, diff.first)
    elif diff.stop:
        first = _abnormal_end_json(diff.stop)
    warnings = chain.from_iterable(side.warnings for side in diff.runs)
    return {
        "equal": diff.equal,
        "first": first,
        "later": [divergence_json(run, diff, each) for each in diff.later],
        "growth": [growth._asdict() for growth in diff.growth],
        "compared": dict(diff.compared),
        "notes": diff.notes,
        "warnings": list(dict.fromkeys(warnings)),
        "sides": list(diff.sides),
        "tolerance": _tolerance_json(diff.tolerance),
        "setup": [setting._asdict() for setting in diff.setup],
        "rates": [{"step": step, **rates._asdict()} for step, rates in diff.rates.items()],
        "order": [_hunk_json(diff, hunk) for hunk in diff.order],
        "expected": [expected._asdict() for expected in diff.expected],
        "resume": _resume_json(diff.resume) if diff.resume else None,
    }


def divergence_json(run: Run, diff: DiffResult, divergence: Divergence) -> Json:
    """Return the keys that every divergence has."""
    return {
        "step": divergence.step,
        "rank": divergence.rank,
        "kind": divergence.kind,
        "name": divergence.name,
        "distance": divergence.distance,
        "message": describe_divergence(diff, divergence),
        "locations": locations_json(diff.run_of(divergence) or run, divergence.site.stack),
    }


def _first_divergence_json(run: Run, diff: DiffResult, first: Divergence) -> Json:
    tensors: Sequence[str] = []
    if first.kind == "collective":
        tensors = diff.explanation.carried
    elif first.tensors:
        tensors = list(first.tensors.tensors)
    result = divergence_json(run, diff, first) | {
        "tensors": tensors,
        "origin": diff.explanation.origin,
        "module": diff.explanation.module,
        "op": first.event.subject if first.event.kind == Kind.OP else None,
        "groups": diff.explanation.groups,
        "blame": diff.explanation.blame,
        "remarks": diff.explanation.remarks,
        "estimated": bool(first.tensors) and not diff.explanation.elements,
        "elements": None,
    }
    if elements := diff.explanation.elements:
        largest = [element._asdict() for element in elements.largest]
        result["elements"] = elements._asdict() | {"largest": largest}
        result["distance"] = elements.distance  # exact, in place of the estimate
    return result


def _abnormal_end_json(stop: AbnormalEnd) -> Json:
    """Return a hang or a crash with all the keys of a first divergence, whose place it takes."""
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


def _tolerance_json(tolerance: DiffTolerance) -> Json | None:
    if tolerance.is_exact:
        return None
    if tolerance.rtol:
        source = "rtol"
    elif tolerance.noise:
        source = "noise"
    else:
        source = "default"
    return {
        "source": source,
        "precision": tolerance.precision,
        "initial": tolerance.limit(0),
        "description": tolerance.describe(),
    }


def _hunk_json(diff: DiffResult, hunk: CallHunk) -> Json:
    calls = [_edit_json(diff, edit) for edit in hunk.edits]
    return {"ranks": hunk.ranks, "steps": hunk.steps, "calls": calls}


def _edit_json(diff: DiffResult, edit: CallEdit) -> Json:
    return {
        "change": edit.change,
        "kind": edit.event.kind,
        "name": edit.event.name,
        "locations": locations_json(diff.runs[edit.side], edit.event.stack),
    }


def _resume_json(resume: ResumeSummary) -> Json:
    return resume._asdict() | {"parts": [part._asdict() for part in resume.parts]}
