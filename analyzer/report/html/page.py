"""Gathers the parts of the page and fills the template."""

import base64
import hashlib
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from ranktrace._analyzer.check.attempts import CheckedAttempt
from ranktrace._analyzer.check.engine import CheckResult
from ranktrace._analyzer.report.commands import trace_command
from ranktrace._analyzer.report.content.attempts import attempts_table, overall_headline
from ranktrace._analyzer.report.content.findings import (
    FindingCard,
    check_command,
    exception_card,
    finding_cards,
)
from ranktrace._analyzer.report.content.formatting import ranks_label, truncated
from ranktrace._analyzer.report.content.rule_coverage import rule_coverage
from ranktrace._analyzer.report.content.run import (
    last_positions_table,
    layout_tables,
    run_facts,
    script_of,
)
from ranktrace._analyzer.report.content.side_by_side import side_by_side
from ranktrace._analyzer.report.html.data import page_data
from ranktrace._analyzer.report.html.distances import between_replicas
from ranktrace._analyzer.report.html.escaping import printable, script_data
from ranktrace._analyzer.report.replayed import describe_run_or_replay, summarize_replay
from ranktrace._analyzer.trace.run import Run, RunStatus
from ranktrace._analyzer.words import counted, some_of, span_of

_ASSETS = Path(__file__).parent / "assets"
_MOST_OF_OTHERS = 5  # other attempts, and findings of each
_STYLES = ["uplot/uPlot.min.css", "page.css", "plots.css"]
_SCRIPTS = [
    "uplot/uPlot.iife.min.js",
    "common.js",
    "charts.js",
    "heatmap.js",
    "lanes.js",
    "bars.js",
    "links.js",
    "timeline.js",
    "main.js",
]


def render(
    run: Run,
    verdict: CheckResult,
    against: Sequence[Run] = (),
    others: Sequence[CheckedAttempt] = (),
) -> str:
    """`others` are the run's other attempts, of which the page has only the findings."""
    checked = [CheckedAttempt(run, verdict), *others]
    shown, apart, replay = finding_cards(run, verdict), between_replicas(run), summarize_replay(run)
    beside = side_by_side(run, against[0]) if against else None
    data = page_data(run, [card.finding for card in shown], apart, beside, replay)
    style, script = _joined(_STYLES), _joined(_SCRIPTS)
    template = _templates().get_template("page.html")
    return template.render(
        run=run,
        summary=describe_run_or_replay(run),
        script_name=script_of(run),
        headline=overall_headline(checked),
        attempts=attempts_table(checked) if others else None,
        other_attempts=_other_attempts(others),
        failure=exception_card(run),
        whereabouts=None
        if run.status == RunStatus.COMPLETE or replay
        else last_positions_table(run),
        cards=shown,
        verdict=verdict,
        check_command=check_command(run, verdict),
        examined=rule_coverage(run, verdict),
        divergence=apart,
        beside=beside,
        has_distances=bool(data["against"]),
        replay=replay,
        has_curves=bool(data["curves"]),
        layout=layout_tables(run),
        facts=run_facts(run),
        data=script_data(data),
        style=style,
        script=script,
        policy=_policy(style, script),
        licence=(_ASSETS / "uplot" / "LICENSE").read_text(encoding="utf-8"),
    )


def _other_attempts(others: Sequence[CheckedAttempt]) -> list[tuple[int, list[FindingCard], str]]:
    """Of those with findings: the number, the gravest findings, and the command for its report."""
    faulty = [each for each in others if each.verdict.findings]
    return [
        (run.attempt, finding_cards(run, verdict)[:_MOST_OF_OTHERS], trace_command("report", run))
        for run, verdict in faulty[:_MOST_OF_OTHERS]
    ]


def _templates() -> Environment:
    templates = Environment(
        loader=FileSystemLoader(_ASSETS),
        autoescape=True,
        finalize=printable,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(
        clipped=truncated,
        counted=counted,
        ranks=ranks_label,
        some_of=some_of,
        span_of=span_of,
    )
    return templates


def _joined(names: list[str]) -> Markup:
    return Markup("\n".join((_ASSETS / name).read_text(encoding="utf-8") for name in names))


def _policy(style: str, script: str) -> str:
    """The browser then loads nothing, and runs no script or style but these very ones."""

    def digest(text: str) -> str:
        return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"

    return (
        f"default-src 'none'; script-src {digest(script)}; style-src {digest(style)}; "
        "img-src data:; base-uri 'none'; form-action 'none'"
    )
