"""The replay of a recorded step as text and as JSON, and the note that `-o` stores in its trace."""

from collections.abc import Iterator

from rich.text import Text

from ranktrace._analyzer.report.content.comparison import describe_compared
from ranktrace._analyzer.report.content.source import format_location
from ranktrace._analyzer.report.json import Json, divergence_json, finding_json
from ranktrace._analyzer.report.text.comparison import divergence_lines
from ranktrace._analyzer.report.text.findings import finding_lines
from ranktrace._analyzer.report.text.step import step_lines
from ranktrace._analyzer.report.text.terminal import Lines, paragraph
from ranktrace._analyzer.trace.events import GapEvent
from ranktrace._analyzer.words import percent, some_of, span_of_ranks
from ranktrace._replay.attempt.runner import ReplayAttempt
from ranktrace._replay.attempt.save_run import seq_offset
from ranktrace._replay.isolate.find_cause import MismatchCause
from ranktrace._replay.recorded import RunDetails
from ranktrace._replay.recurrence import Recurrence
from ranktrace._replay.render.common import fault_json, fault_lines, outcome_json, verdict_line
from ranktrace._replay.render.precision import precision_json, precision_lines
from ranktrace._replay.result import ReplayMethod, ReplayResult
from ranktrace._tracer.format.vocabulary import Kind


def recorded_json(result: ReplayResult[RunDetails]) -> Json:
    """Return the answer of `trace replay RUN --format json`."""
    details = result.details
    run = details.plan.run
    best = details.attempts.best
    comparison = best.verification.comparison
    first = best.verification.first
    findings = []
    for each in details.recurrences:
        findings.append(finding_json(run, each.finding) | {"recurred": each.has_recurred})
    noise = None if result.is_exact else details.attempts.drift.noise
    return outcome_json(result) | {
        "recurred": findings[0]["recurred"] if findings else None,
        "from_step": best.start.step,
        "checkpoint": best.start.checkpoint_files,
        "alone": best.start.is_alone,
        "fallbacks": [_failed_attempt_json(attempt) for attempt in details.attempts.failed],
        "seconds": result.seconds,
        "fault": fault_json(result.fault, run.short_path) if result.fault else None,
        "cause": _cause_json(details.cause) if details.cause else None,
        "distance": result.distance,
        "tolerance": None if result.is_exact else best.verification.tolerance(noise),
        "between_replays": noise,
        "ranks": result.ranks,
        "first": divergence_json(run, comparison, first) if first else None,
        "compared": dict(comparison.compared),
        "findings": findings,
        "precision": precision_json(details.precision.details) if details.precision else None,
        "output": str(details.output) if details.output else None,
        "notes": _notes(result),
    }


def recorded_lines(result: ReplayResult[RunDetails]) -> Lines:
    """Show what came again, the step, its findings, the fault, the verdict, and the method."""
    details = result.details
    run = details.plan.run
    best = details.attempts.best
    for recurrence in details.recurrences:
        yield from paragraph(_describe_recurrence(recurrence), style="bold")
    if details.recurrences:
        yield Text()
    if result.is_exact:
        yield from step_lines(run, [run.ranks[rank] for rank in result.ranks], result.step)
        yield Text()
    for finding in details.findings:
        yield from finding_lines(run, finding)
        yield Text()
    if result.fault:
        replayed = details.fault_attempt.trace or run  # it also has the files that only ops run in
        yield from fault_lines(
            result.fault,
            place_of=lambda at: format_location(run, at),
            source_of=lambda at: run.source_line(at) or replayed.source_line(at),
        )
    if details.precision:
        yield from precision_lines(details.precision)

    where = f"on {span_of_ranks(result.ranks)}"
    yield verdict_line(result, f"Step {result.step}", where)
    if not result.is_exact:
        yield from _difference_lines(result)
    for note in (*_notes(result), *details.written):
        yield from paragraph(note)
    if best.outcome.shortfall and not result.is_exact:
        yield from last_output_lines(best)
    compared = describe_compared(best.verification.comparison) or "its calls"
    method = f"Ran the command again {best.start.describe()}, in {result.seconds:.1f} s"
    yield from paragraph(f"{method}, and compared {compared}.", style="dim")


def stored_note(result: ReplayResult[RunDetails]) -> Json:
    """Return the replay note of the best attempt's saved trace, which `trace report` reads."""
    details = result.details
    run = details.plan.run
    saved = details.attempts.best
    fault = None
    if result.fault:
        event = None
        if details.fault_attempt is saved and result.fault.op.event is not None:
            event = result.fault.op.event + seq_offset(saved, result.fault.rank)
        fault = fault_json(result.fault, run.short_path) | {"event": event}
    return {
        "step": result.step,
        "method": str(result.method),
        "match": str(result.match),
        "of": str(run.path),
        "fault": fault,
        "dry": [0, saved.start.step - 1] if saved.start.step else None,
    }


def last_output_lines(attempt: ReplayAttempt) -> Lines:
    """Show the end of what an attempt's command printed."""
    if attempt.outcome.last_output:
        yield Text("Its last output:")
    for line in attempt.outcome.last_output:
        yield Text(f"  {line}", "dim")


def _difference_lines(result: ReplayResult[RunDetails]) -> Lines:
    details = result.details
    verification = details.attempts.best.verification
    first = verification.first
    assert first is not None
    yield Text(f"The replay leaves the recording in step {first.step}, on rank {first.rank}.")
    yield from divergence_lines(details.plan.run, verification.comparison, first)
    if result.distance > 0:
        distance = percent(result.distance, estimate=True)
        yield Text(f"  Tensors that were read together are never more than {distance} apart.")
        yield from paragraph(_describe_tolerance(details), "  ")
    if details.cause:
        yield from paragraph(details.cause.message, style="bold")


def _describe_recurrence(recurrence: Recurrence) -> str:
    rule = recurrence.finding.rule
    if recurrence.has_recurred is None:
        return f"Whether {rule} would come again is not known, as {recurrence.remark}."
    if not recurrence.has_recurred:
        return f"The finding {rule} did not come again in the replay."
    if recurrence.remark:
        return f"The finding {rule} came again in the replay, {recurrence.remark}."
    return f"The finding {rule} came again in the replay."


def _describe_tolerance(details: RunDetails) -> str:
    verification = details.attempts.best.verification
    noise = details.attempts.drift.noise
    limit = percent(verification.tolerance(noise))
    if not verification.begins_with_rounding:
        return f"Up to {limit} counts as close."
    if noise is None:
        return f"Up to {limit} counts as close in {verification.precision}."
    return (
        f"Two replays are {percent(noise, estimate=True)} apart, and so up to {limit} counts as "
        f"close in {verification.precision}."
    )


def _cause_json(cause: MismatchCause) -> Json:
    return {
        "kind": str(cause.kind),
        "message": cause.message,
        "names": list(cause.names),
        "blame": list(cause.blame),
        "ruled_out": list(cause.ruled_out),
    }


def _failed_attempt_json(attempt: ReplayAttempt) -> Json:
    return {
        "method": str(attempt.start.method),
        "from_step": attempt.start.step,
        "alone": attempt.start.is_alone,
        "reason": _reason_for_failure(attempt),
    }


def _reason_for_failure(attempt: ReplayAttempt) -> str:
    first = attempt.verification.first
    shortfall = attempt.outcome.shortfall
    # A missing call has no role, and only follows from the shortfall.
    if first is None or (shortfall and not first.role):
        return shortfall or ""
    return f"in step {first.step}, {attempt.verification.describe(first)}"


def _notes(result: ReplayResult[RunDetails]) -> list[str]:
    details = result.details
    return [*_notes_on_attempts(result), *_notes_on_evidence(result), *details.notes]


def _notes_on_attempts(result: ReplayResult[RunDetails]) -> Iterator[str]:
    """Say how the replay was run, and what was or was not tried."""
    plan = result.details.plan
    attempts = result.details.attempts
    outcome = attempts.best.outcome
    yield from outcome.caveats
    yield from plan.notes_on_checkpoints()
    for attempt in attempts.failed:
        yield f"A replay {attempt.start.describe()}, failed: {_reason_for_failure(attempt)}."
    if changed := [plan.run.short_path(file) for file in plan.changed_sources]:
        yield f"Changed since the recording: {some_of(changed, 5)}."
    if result.is_exact:
        return
    if outcome.shortfall:
        yield f"The replay fell short of the step's end: {outcome.shortfall}."
    if untried := attempts.untried:
        way = "a whole re-run" if untried.method == ReplayMethod.RERUN else "a further attempt"
        yield f"--full allows {way}, which takes about {untried.describe_duration()}."


def _notes_on_evidence(result: ReplayResult[RunDetails]) -> Iterator[str]:
    """Say what limits the verdict or the fault."""
    details = result.details
    plan = details.plan
    best = details.attempts.best
    if idle := [rank for rank, call in plan.last_calls.items() if call.step < plan.step]:
        yield f"In the recording, {span_of_ranks(idle)} computed nothing in that step."
    gaps: list[GapEvent] = []
    for rank in details.fault_attempt.replayed_ranks.values():
        gaps += rank.of_kind(Kind.GAP)
    if gaps:
        yield f"Watching failed at times, so a fault may be misplaced: {gaps[0].details['cause']}"
    if best is not details.attempts.watched:
        yield (
            "Only a second attempt, which watched no op, was exact. Either watching changes an "
            "op's rounding, or the job is not quite deterministic."
        )
    if result.is_exact and best.verification.incidental:
        first = best.verification.incidental[0]
        what = best.verification.describe(first)
        yield f"In step {first.step}, {what}. It changed no weight, gradient or output."
    for rank in plan.run.ranks.values():
        for damage in sorted(rank.damaged_tensors):
            yield f"A snapshot was passed over: {damage}."
