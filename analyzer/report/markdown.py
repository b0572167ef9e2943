"""Renders `trace report --format markdown`: a short report to paste into a bug tracker.

Trackers turn `@name`, `#12` and addresses into links even where they are escaped. So any word from
the trace that could mean something there goes into a code span or a fenced block.

The private generators yield Markdown blocks. Empty blocks are dropped.
"""

import re
from collections.abc import Iterator, Sequence

from ranktrace._analyzer.check.attempts import CheckedAttempt
from ranktrace._analyzer.check.engine import CheckResult
from ranktrace._analyzer.report.content.attempts import attempts_table, overall_headline
from ranktrace._analyzer.report.content.findings import (
    FindingCard,
    check_command,
    describe_effect,
    exception_card,
    finding_cards,
    headline,
)
from ranktrace._analyzer.report.content.formatting import (
    ranks_label,
    replace_control_characters,
    trace_command,
    truncated,
)
from ranktrace._analyzer.report.content.replay import (
    ReplaySummary,
    describe_run_or_replay,
    summarize_replay,
)
from ranktrace._analyzer.report.content.rule_coverage import rule_coverage
from ranktrace._analyzer.report.content.run import last_positions_table, run_facts
from ranktrace._analyzer.report.content.side_by_side import side_by_side
from ranktrace._analyzer.report.content.source import SourceExcerpt
from ranktrace._analyzer.trace.run import Run, RunStatus
from ranktrace._analyzer.words import counted

# The report has to stay short enough for a comment.
_MAX_FINDINGS = 5
_MAX_WARNINGS = 3
_MAX_LIST_ITEMS = 8
_MAX_PROSE_LENGTH = 2000

# A word or a number that means nothing to Markdown or to a tracker.
_HARMLESS_WORD = re.compile(r"[^\W_]+([-'][^\W\d_]+)*|[-+]?[0-9][-+0-9.,e]*%?|[=-]")
_LINE_MARKERS = {"culprit": ">", "related": "-"}


def markdown(
    run: Run,
    result: CheckResult,
    against: Sequence[Run] = (),
    others: Sequence[CheckedAttempt] = (),
) -> str:
    """Return the report on `run`. `against` are the good runs, and `others` its other attempts."""
    blocks: list[str] = []
    title = _prose(headline(run, result).text)
    if others:
        blocks += _attempts_section([CheckedAttempt(run, result), *others])
        title = f"Attempt {run.attempt}: {title}"
    blocks.append(f"## {title}")
    blocks += _problems_section(run, result)
    if against:
        blocks += _good_run_section(run, against[0])
    blocks += _run_section(run, result)
    return "\n\n".join(block for block in blocks if block) + "\n"


def _attempts_section(attempts: Sequence[CheckedAttempt]) -> Iterator[str]:
    """Yield a list of all attempts, and the gravest finding of each but the first."""
    yield f"## {_prose(overall_headline(attempts).text)}"
    items = []
    for attempt, script, summary, tally in attempts_table(attempts).rows[:_MAX_LIST_ITEMS]:
        items.append(f"{attempt}, {_code(script)}: {summary}. {_prose(tally)}")
    yield _bullet_list(items)
    faulty = [each for each in attempts[1:] if each.verdict.findings]
    for run, result in faulty[:_MAX_FINDINGS]:
        yield f"## Attempt {run.attempt}: {_prose(headline(run, result).text)}"
        yield from _finding_section(finding_cards(run, result)[0])
        yield f"{_code(trace_command('report', run))} has more on this attempt."


def _problems_section(run: Run, result: CheckResult) -> Iterator[str]:
    """Yield the trace's gaps, a replay's fault, the findings, and how an unfinished run ended."""
    yield f"ranktrace on {_code(str(run.path))}: {describe_run_or_replay(run)}."
    for warning in run.warnings[:_MAX_WARNINGS]:
        yield f"**The trace is incomplete:** {_prose(warning)}"
    replay = summarize_replay(run)
    if replay:
        yield from _replay_section(replay)
    quoted_places: set[str] = set()
    for card in finding_cards(run, result)[:_MAX_FINDINGS]:
        yield from _finding_section(card)
        quoted_places.update(excerpt.place for excerpt in card.excerpts)
    omitted = len(result.findings) - _MAX_FINDINGS
    if omitted > 0:
        yield f"{_code(check_command(run, result))} shows {counted(omitted, 'more finding')}."
    if run.status != RunStatus.COMPLETE and not replay:
        yield from _ending_section(run, quoted_places)


def _finding_section(card: FindingCard) -> Iterator[str]:
    finding = card.finding
    title = f"### {finding.severity} {_code(finding.rule)}: step {finding.step}"
    if finding.ranks:
        title += f", {ranks_label(finding.ranks)}"
    if finding.blame:
        title += f", caused by {ranks_label(finding.blame)}"
    yield title
    yield f"**Cause:** {_prose(finding.message)}"
    yield _source_block(card.excerpts)
    consequences = [describe_effect(effect) for effect in finding.effects]
    if finding.consequence:
        consequences.insert(0, finding.consequence)
    if consequences:
        yield f"**Consequence:** {_prose(' '.join(consequences))}"
    yield f"**Fix:** {_prose(finding.remedy)}"
    if card.replay:
        yield f"**See it happen:** {_code(card.replay)}"


def _ending_section(run: Run, quoted_places: set[str]) -> Iterator[str]:
    """Yield the exception, if any, and where each rank is. Source is not quoted a second time."""
    if exception := exception_card(run):
        yield f"### {_prose(exception.title)}"
        yield _fenced_block(exception.message.splitlines()[:_MAX_LIST_ITEMS])
        if exception.excerpts and exception.excerpts[0].place not in quoted_places:
            yield _source_block(exception.excerpts[:1])
    elif run.status == RunStatus.RUNNING:
        yield "### Where the ranks are"
    else:
        yield "### Where the ranks stopped"
    items = []
    for ranks, step, position, line in last_positions_table(run).rows[:_MAX_LIST_ITEMS]:
        items.append(f"{ranks}: step {step}, {_prose(f'{position} {line}')}")
    yield _bullet_list(items)


def _replay_section(replay: ReplaySummary) -> Iterator[str]:
    yield f"This is a replay of {_code(replay.of)}."
    fault = replay.fault
    if not fault:
        return
    yield f"**On rank {fault.rank}:** {_prose(fault.message)}"
    yield _source_block(fault.excerpts)
    lines = []
    for op in fault.ops:
        marker = ">" if op.is_fault else " "
        outputs = ", ".join(description for description, _ in op.outputs)
        lines.append(f"{marker} {op.name} -> {outputs}")
    yield _fenced_block(lines)


def _good_run_section(run: Run, good: Run) -> Iterator[str]:
    beside = side_by_side(run, good)
    yield f"### Against {_code(str(good.path))}"
    yield _prose(" ".join([beside.outcome, beside.first, *beside.notes]))
    items = []
    for label, ours, theirs in beside.table.rows[:_MAX_LIST_ITEMS]:
        if ours != theirs and label not in ("run", "started"):  # those two always differ
            items.append(f"{_code(label)} is {_code(ours)} here, and {_code(theirs)} there")
    yield _bullet_list(items)


def _run_section(run: Run, result: CheckResult) -> Iterator[str]:
    yield "### The run"
    evidence = rule_coverage(run, result).evidence
    applied = counted(len(result.applied), "rule")
    yield f"Applied {applied} to {evidence}, and skipped {len(result.skipped)}."
    facts = run_facts(run)[:_MAX_LIST_ITEMS]
    yield _bullet_list([f"{label}: {_code(value)}" for label, value in facts if value])


def _bullet_list(items: list[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


def _source_block(excerpts: Sequence[SourceExcerpt]) -> str:
    lines = []
    for excerpt in excerpts:
        lines.append(excerpt.place)
        for line in excerpt.lines:
            text = f"{_LINE_MARKERS.get(line.part, ' ')} {line.number:>4} | {line.text}"
            if line.label:
                text += f"   <- {line.label}"
            lines.append(text.rstrip())
    return _fenced_block(lines)


def _prose(text: str) -> str:
    """Return `text` on one line, with each word that is not harmless in a code span.

    Never put the result at the start of a line, where a number or a dash would begin a list.
    """
    words = replace_control_characters(truncated(text, _MAX_PROSE_LENGTH)).split()
    return " ".join(map(_escape_word, words))


def _escape_word(word: str) -> str:
    """Put a word into a code span if necessary, and leave the sentence's punctuation outside."""
    opening = "(" if word.startswith("(") else ""
    rest = word.removeprefix(opening)
    core = rest.rstrip(".,;:?")
    if core.endswith(")") and "(" not in core:
        core = core[:-1]
    closing = rest.removeprefix(core)
    if not core or _HARMLESS_WORD.fullmatch(core):
        return word
    return opening + _code(core) + closing


def _code(text: str) -> str:
    text = " ".join(replace_control_characters(text).splitlines())
    if not text:
        return "none"
    ticks = _backticks(text, at_least=1)
    padding = " " if "`" in text else ""
    return f"{ticks}{padding}{text}{padding}{ticks}"


def _fenced_block(lines: Sequence[str]) -> str:
    text = replace_control_characters("\n".join(lines))
    if not text:
        return ""
    fence = _backticks(text, at_least=3)
    return f"{fence}text\n{text}\n{fence}"


def _backticks(text: str, at_least: int) -> str:
    """Return more backticks than `text` has in a row, so that it cannot end its own quoting."""
    longest = max(map(len, re.findall("`+", text)), default=0)
    return "`" * max(at_least, longest + 1)
