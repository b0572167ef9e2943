"""What `--format json` prints. docs/commands.md lists the keys, which stay as they are."""

import json
import math
from collections.abc import Iterable, Sequence
from typing import Any

from tracer.format.reader import Location

from ..check import Verdict
from ..diff.comparison import Comparison, Divergence
from ..events import Event
from ..finding import Finding
from ..parameters import Parameter, parameters_of
from ..rank import Rank
from ..run import Run
from ..stored import stored
from ..summary import summarise_models
from .comparison_json import explanation, sections
from .describe import describe_divergence, describe_event

Json = dict[str, Any]


def strict(value: Json) -> str:
    """NaN and the infinities, which JSON lacks, become null."""
    return json.dumps(_finite(value), indent=2, allow_nan=False)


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
            {"name": model.name, "parameters": model.parameters, "replicas": model.replicas}
            for model in summarise_models(ranks[0])
        ],
        "exception": failure and _exception(run, *failure),
        "level": ranks[0].settings.level,
        "stored": stored(ranks[0])._asdict(),
        "warnings": run.warnings,
    }
    if with_parameters:
        result["parameters"] = [
            _parameter(r, each) for r in ranks for each in parameters_of(run, r)
        ]
    if step is not None:
        present = [rank for rank in ranks if step <= rank.step_count]
        events = [_event(run, rank, event) for rank in present for event in rank.steps[step].events]
        result |= {"step": step, "events": events}
    return result


def verdict_json(run: Run, verdict: Verdict) -> Json:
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


def comparison_json(run: Run, comparison: Comparison) -> Json:
    first = comparison.first
    return {
        "equal": first is None,
        "first": first and divergence_json(run, comparison, first) | explanation(comparison, first),
        "later": [divergence_json(run, comparison, each) for each in comparison.later],
        "growth": [growth._asdict() for growth in comparison.growth],
        "compared": dict(comparison.compared),
        "notes": comparison.notes,
        "warnings": list(dict.fromkeys(each for side in comparison.runs for each in side.warnings)),
        **sections(comparison, locations_json),
    }


def divergence_json(run: Run, comparison: Comparison, divergence: Divergence) -> Json:
    return {
        "step": divergence.step,
        "rank": divergence.rank,
        "kind": divergence.kind,
        "name": divergence.name,
        "distance": divergence.distance,
        "message": describe_divergence(comparison, divergence),
        "locations": locations_json(comparison.run_of(divergence) or run, divergence.site.stack),
    }


def locations_json(run: Run, locations: Iterable[Location]) -> list[Json]:
    return [{"file": run.short_path(at.file), "line": at.line} for at in locations]


def _exception(run: Run, rank: Rank, exception: Event) -> Json:
    return {
        "rank": rank.number,
        "step": exception.step,
        "type": exception.subject,
        "message": exception.details["message"],
        "locations": locations_json(run, exception.stack),
    }


def _parameter(rank: Rank, parameter: Parameter) -> Json:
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
        "seconds": None if event.end_ns is None else (event.end_ns - event.start_ns) / 1e9,
        "locations": locations_json(run, event.stack),
    }


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
