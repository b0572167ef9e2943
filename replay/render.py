"""A replay's result as text and as JSON."""

import functools
from collections.abc import Iterator

from rich.text import Text

from ranktrace._analyzer.report.content.describe import describe_compared, describe_divergence
from ranktrace._analyzer.report.json import Json, divergence_json, finding_json
from ranktrace._analyzer.report.text.comparison import divergence_lines
from ranktrace._analyzer.report.text.findings import finding_lines
from ranktrace._analyzer.report.text.step import step_lines
from ranktrace._analyzer.report.text.terminal import Lines, format_location, paragraph
from ranktrace._analyzer.words import percent, some_of, span_of_ranks
from ranktrace._replay.attempt.runner import Attempt
from ranktrace._replay.attempt.save_run import shift_of
from ranktrace._replay.capsule.render_precision import precision_json, precision_lines
from ranktrace._replay.fallback import describe_duration, describe_start
from ranktrace._replay.fault import fault_json, fault_lines
from ranktrace._replay.mailbox import RERUN
from ranktrace._replay.result import Result
from ranktrace._replay.verify import Match
from ranktrace._tracer.format.vocabulary import Kind


def result_json(result: Result, seconds: float) -> Json:
    run, best, cause = result.plan.run, result.climb.best, result.cause
    comparison = best.verdict.comparison
    first = comparison.first
    return {
        "step": result.plan.step,
        "exact": result.is_exact,
        "match": str(best.verdict.match),
        "method": best.start.method,
        "from_step": best.start.step,
        "alone": best.start.is_alone,
        "fallbacks": [_fallback_json(attempt) for attempt in result.climb.failed],
        "seconds": seconds,
        "fault": result.fault and fault_json(result.fault, run.short_path),
        "cause": cause
        and {
            "kind": cause.kind,
            "message": cause.message,
            "names": list(cause.names),
            "blame": list(cause.blame),
            "ruled_out": list(cause.ruled_out),
        },
        "distance": best.verdict.distance,
        "ranks": list(result.plan.last_calls),
        "first": first and divergence_json(run, comparison, first),
        "compared": dict(comparison.compared),
        "findings": [finding_json(run, finding) for finding in result.findings],
        "precision": result.precision and precision_json(result.precision),
        "output": result.output and str(result.output),
        "notes": list(_notes(result)),
    }


def result_note(result: Result, kept: Attempt) -> Json:
    """For the replay's own trace."""
    run, fault = result.plan.run, None
    if result.fault:
        event = result.fault.seen.get("event") if result.witness is kept else None
        shifted = None if event is None else event + shift_of(kept, result.fault.rank)
        fault = fault_json(result.fault, run.short_path) | {"event": shifted}
    return {
        "step": result.plan.step,
        "method": kept.start.method,
        "match": str(kept.verdict.match),
        "of": str(run.path),
        "fault": fault,
        "dry": [0, kept.start.step - 1] if kept.start.step else None,
    }


def result_lines(result: Result, seconds: float) -> Lines:
    plan, best = result.plan, result.climb.best
    run, ranks = plan.run, [plan.run.ranks[rank] for rank in plan.last_calls]
    if result.is_exact:
        yield from step_lines(run, ranks, plan.step)
        yield Text()
    for finding in result.findings:
        yield from finding_lines(run, finding)
        yield Text()
    if result.fault:
        replayed = result.witness.trace or run  # it also has the files that only ops run in
        yield from fault_lines(
            result.fault,
            functools.partial(format_location, run),
            lambda at: run.source_line(at) or replayed.source_line(at),
        )
        yield Text()
    if result.precision:
        yield from precision_lines(result.precision)
        yield Text()
    if result.is_exact:
        where = span_of_ranks(plan.last_calls)
        yield Text(f"Step {plan.step} replayed exactly on {where}.", "bold green")
    else:
        yield from _difference_lines(result)
    for note in (*_notes(result), *result.written):
        yield from paragraph(note)
    if best.ending.shortfall and not result.is_exact:
        yield from last_output_lines(best)
    compared = describe_compared(best.verdict.comparison) or "its calls"
    method = f"Ran the command again {describe_start(best.start)}, in {seconds:.1f} s"
    yield from paragraph(f"{method}, and compared {compared}.", style="dim")


def last_output_lines(attempt: Attempt) -> Lines:
    if lines := attempt.ending.last_output:
        yield Text("Its last output:")
        yield from (Text(f"  {line}", "dim") for line in lines)


def _difference_lines(result: Result) -> Lines:
    plan, verdict = result.plan, result.climb.best.verdict
    first = verdict.comparison.first
    assert first is not None
    how = "closely, but not bit for bit" if verdict.match == Match.CLOSE else "differently"
    yield Text(f"Step {plan.step} replayed {how}", "bold red")
    yield Text(f"The replay leaves the recording in step {first.step}, on rank {first.rank}.")
    yield from divergence_lines(plan.run, verdict.comparison, first)
    if verdict.distance > 0:
        distance = percent(verdict.distance, estimate=True)
        yield Text(f"  Tensors that were read together are never more than {distance} apart.")
    if result.cause:
        yield from paragraph(result.cause.message, style="bold")


def _fallback_json(attempt: Attempt) -> Json:
    start = attempt.start
    way = {"method": start.method, "from_step": start.step, "alone": start.is_alone}
    return way | {"reason": _failure(attempt)}


def _failure(attempt: Attempt) -> str:
    comparison = attempt.verdict.comparison
    if (first := comparison.first) is None or (attempt.ending.shortfall and not first.role):
        return attempt.ending.shortfall or ""
    return f"in step {first.step}, {describe_divergence(comparison, first)}"


def _notes(result: Result) -> Iterator[str]:
    climb, run = result.climb, result.plan.run
    best, verdict = climb.best, climb.best.verdict
    yield from best.ending.caveats
    for attempt in climb.failed:
        yield f"A replay {describe_start(attempt.start)}, failed: {_failure(attempt)}."
    if changed := [run.short_path(file) for file in result.plan.changed_sources]:
        yield f"Changed since the recording: {some_of(changed, 5)}."
    if best.ending.shortfall and not result.is_exact:
        yield f"The replay fell short of the step's end: {best.ending.shortfall}."
    if (untried := climb.untried) and not result.is_exact:
        way = "a whole re-run" if untried.method == RERUN else "a further attempt"
        yield f"--full allows {way}, which takes about {describe_duration(untried.seconds)}."
    if idle := [n for n, call in result.plan.last_calls.items() if call.step < result.plan.step]:
        yield f"In the recording, {span_of_ranks(idle)} computed nothing in that step."
    watched = result.witness.trace.ranks.values() if result.witness.trace else ()
    for gap in [gap for rank in watched for gap in rank.of_kind(Kind.GAP)][:1]:
        yield f"Watching failed at times, so a fault may be misplaced: {gap.details['cause']}"
    if best is not climb.watched:
        yield (
            "Only a second attempt, which watched no op, was exact. Either watching changes an "
            "op's rounding, or the job is not quite deterministic."
        )
    if result.is_exact and verdict.incidental:
        first = verdict.incidental[0]
        what = describe_divergence(verdict.comparison, first)
        yield f"In step {first.step}, {what}. It changed no weight, gradient or output."
    for rank in result.plan.run.ranks.values():
        for cause in sorted(rank.damaged_tensors):
            yield f"A snapshot was passed over: {cause}."
    yield from result.notes
