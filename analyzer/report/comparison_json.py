"""The JSON of a diff around its divergences. docs/diff.md lists the keys."""

from collections.abc import Callable, Iterable
from typing import Any

from tracer.format.reader import Location
from tracer.format.vocabulary import Kind

from ..diff.comparison import Comparison, Divergence
from ..diff.parts import Hunk
from ..diff.tolerance import Tolerance
from ..run import Run

Json = dict[str, Any]
_Locate = Callable[[Run, Iterable[Location]], list[Json]]


def sections(comparison: Comparison, locate: _Locate) -> Json:
    tolerance, resume = comparison.tolerance, comparison.resume
    return {
        "sides": list(comparison.sides),
        "tolerance": None if tolerance.is_exact else _tolerance(tolerance),
        "setup": [setting._asdict() for setting in comparison.setup],
        "rates": [{"step": step, **rates._asdict()} for step, rates in comparison.rates.items()],
        "order": [_hunk(comparison, hunk, locate) for hunk in comparison.order],
        "expected": [expected._asdict() for expected in comparison.expected],
        "resume": resume and resume._asdict() | {"parts": [p._asdict() for p in resume.parts]},
    }


def explanation(comparison: Comparison, first: Divergence) -> Json:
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


def _tolerance(tolerance: Tolerance) -> Json:
    return {
        "source": "rtol" if tolerance.rtol else "noise" if tolerance.noise else "default",
        "precision": tolerance.precision,
        "initial": tolerance.limit(0),
        "description": tolerance.describe(),
    }


def _hunk(comparison: Comparison, hunk: Hunk, locate: _Locate) -> Json:
    calls = [
        {
            "change": edit.change,
            "kind": edit.event.kind,
            "name": edit.event.name,
            "locations": locate(comparison.runs[edit.side], edit.event.stack),
        }
        for edit in hunk.edits
    ]
    return {"ranks": hunk.ranks, "steps": hunk.steps, "calls": calls}
