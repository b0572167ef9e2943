"""A short report to paste into a bug tracker.

Trackers link `@name`, `#12` and addresses even where they are escaped. So whatever could mean
something there goes into a code span or a fenced block.
"""

import re
from collections.abc import Iterator, Sequence

from ranktrace._analyzer.check.attempts import CheckedAttempt
from ranktrace._analyzer.check.engine import CheckResult
from ranktrace._analyzer.report.commands import trace_command
from ranktrace._analyzer.report.content.attempts import attempts_table, overall_headline
from ranktrace._analyzer.report.content.describe import describe_effect
from ranktrace._analyzer.report.content.findings import (
    FindingCard,
    check_command,
    exception_card,
    finding_cards,
    headline,
)
from ranktrace._analyzer.report.content.formatting import (
    ranks_label,
    replace_control_characters,
    truncated,
)
from ranktrace._analyzer.report.content.rule_coverage import rule_coverage
from ranktrace._analyzer.report.content.run import last_positions_table, run_facts
from ranktrace._analyzer.report.content.side_by_side import side_by_side
from ranktrace._analyzer.report.content.source import SourceExcerpt
from ranktrace._analyzer.report.replayed import (
    ReplaySummary,
    describe_run_or_replay,
    summarize_replay,
)
from ranktrace._analyzer.trace.run import Run, RunStatus
from ranktrace._analyzer.words import counted

_MOST_FINDINGS, _MOST_WARNINGS, _MOST_ROWS = 5, 3, 8
_HARMLESS = re.compile(r"[^\W_]+([-'][^\W\d_]+)*|[-+]?[0-9][-+0-9.,e]*%?|[=-]")
_WORD = re.compile(r"(\(?)(.*?)([.,;:?]*)")


def markdown(
    run: Run,
    verdict: CheckResult,
    against: Sequence[Run] = (),
    others: Sequence[CheckedAttempt] = (),
) -> str:
    """`others` are the run's other attempts."""
    blocks = [
        *_attempts([CheckedAttempt(run, verdict), *others]),
        *_blocks(run, verdict, against, others),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _attempts(checked: Sequence[CheckedAttempt]) -> Iterator[str]:
    """A line for each, and the gravest findings of those that the rest is not about."""
    if len(checked) == 1:
        return
    yield f"## {_prose(overall_headline(checked).text)}"
    yield "\n".join(
        f"- {attempt}, {_code(script)}: {described}. {_prose(tally)}"
        for attempt, script, described, tally in attempts_table(checked).rows[:_MOST_ROWS]
    )
    for run, verdict in [each for each in checked[1:] if each.verdict.findings][:_MOST_FINDINGS]:
        yield f"## Attempt {run.attempt}: {_prose(headline(run, verdict).text)}"
        yield from _finding(finding_cards(run, verdict)[0])
        yield f"{_code(trace_command('report', run))} has more on this attempt."


def _blocks(
    run: Run, verdict: CheckResult, against: Sequence[Run], others: Sequence[CheckedAttempt]
) -> Iterator[str]:
    attempt = f"Attempt {run.attempt}: " if others else ""
    yield f"## {attempt}{_prose(headline(run, verdict).text)}"
    yield f"ranktrace on {_code(str(run.path))}: {describe_run_or_replay(run)}."
    for warning in run.warnings[:_MOST_WARNINGS]:
        yield f"**The trace is incomplete:** {_prose(warning)}"
    if replay := summarize_replay(run):
        yield from _replay(replay)
    shown = finding_cards(run, verdict)[:_MOST_FINDINGS]
    for card in shown:
        yield from _finding(card)
    if (more := len(verdict.findings) - _MOST_FINDINGS) > 0:
        yield f"{_code(check_command(run, verdict))} shows {counted(more, 'more finding')}."
    if run.status != RunStatus.COMPLETE and not replay:
        yield from _ending(run, {each.place for card in shown for each in card.excerpts})
    for good in against[:1]:
        beside = side_by_side(run, good)
        yield f"### Against {_code(str(good.path))}"
        yield _prose(" ".join([beside.outcome, beside.first, *beside.notes]))
        yield "\n".join(
            f"- {_code(label)} is {_code(ours)} here, and {_code(theirs)} there"
            for label, ours, theirs in beside.table.rows[:_MOST_ROWS]
            if ours != theirs and label not in ("run", "started")
        )
    looked_at = rule_coverage(run, verdict)
    yield "### The run"
    rules = f"Applied {counted(len(verdict.applied), 'rule')} to {looked_at.evidence}"
    yield f"{rules}, and skipped {len(verdict.skipped)}."
    yield "\n".join(
        f"- {label}: {_code(value)}" for label, value in run_facts(run)[:_MOST_ROWS] if value
    )


def _finding(card: FindingCard) -> Iterator[str]:
    finding = card.finding
    ranks = f", {ranks_label(finding.ranks)}" if finding.ranks else ""
    blame = f", caused by {ranks_label(finding.blame)}" if finding.blame else ""
    yield f"### {finding.severity} {_code(finding.rule)}: step {finding.step}{ranks}{blame}"
    yield f"**Cause:** {_prose(finding.message)}"
    yield _source(card.excerpts)
    if results := [*filter(None, [finding.consequence]), *map(describe_effect, finding.effects)]:
        yield f"**Consequence:** {_prose(' '.join(results))}"
    yield f"**Fix:** {_prose(finding.remedy)}"
    yield card.replay and f"**See it happen:** {_code(card.replay)}"


def _ending(run: Run, quoted: set[str]) -> Iterator[str]:
    if first := exception_card(run):
        yield f"### {_prose(first.title)}"
        yield _block(first.message.splitlines()[:_MOST_ROWS])
        yield _source([each for each in first.excerpts[:1] if each.place not in quoted])
    else:
        yield f"### Where the ranks {'are' if run.status == RunStatus.RUNNING else 'stopped'}"
    yield "\n".join(
        f"- {ranks}: step {step}, {_prose(f'{what} {line}')}"
        for ranks, step, what, line in last_positions_table(run).rows[:_MOST_ROWS]
    )


def _replay(replay: ReplaySummary) -> Iterator[str]:
    yield f"This is a replay of {_code(replay.of)}."
    if fault := replay.fault:
        yield f"**On rank {fault.rank}:** {_prose(fault.message)}"
        yield _source(fault.excerpts)
        yield _block(
            [
                f"{'>' if op.is_fault else ' '} {op.name} -> {', '.join(t for t, _ in op.outputs)}"
                for op in fault.ops
            ]
        )


def _source(excerpts: Sequence[SourceExcerpt]) -> str:
    lines = []
    for excerpt in excerpts:
        lines.append(excerpt.place)
        for number, text, part, label in excerpt.lines:
            sign = {"culprit": ">", "related": "-"}.get(part, " ")
            lines.append(f"{sign} {number:>4} | {text}{f'   <- {label}' if label else ''}".rstrip())
    return _block(lines)


def _prose(text: str) -> str:
    """Never at the start of a line, where a number or a dash would begin a list."""
    words = []
    for word in replace_control_characters(truncated(text, 2000)).split():
        opening, core, stop = _WORD.fullmatch(word).groups()  # type: ignore[union-attr]
        if core.endswith(")") and "(" not in core:
            core, stop = core[:-1], f"){stop}"
        words.append(
            opening + (core if not core or _HARMLESS.fullmatch(core) else _code(core)) + stop
        )
    return " ".join(words)


def _code(text: str) -> str:
    text = " ".join(replace_control_characters(text).splitlines())
    ticks, padding = _ticks(text, 1), " " * ("`" in text)
    return f"{ticks}{padding}{text}{padding}{ticks}" if text else "none"


def _block(lines: Sequence[str]) -> str:
    text = replace_control_characters("\n".join(lines))
    return f"{_ticks(text, 3)}text\n{text}\n{_ticks(text, 3)}" if text else ""


def _ticks(text: str, least: int) -> str:
    """More than the text has in a row."""
    return "`" * max([least, *(len(row) + 1 for row in re.findall("`+", text))])
