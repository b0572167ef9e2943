"""Gathers the parts of the page and fills the template."""

import base64
import hashlib
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from ranktrace._analyzer.check import Verdict
from ranktrace._analyzer.report.attempts import attempts_table, overall_headline
from ranktrace._analyzer.report.cards import Card, cards, check_command, failure
from ranktrace._analyzer.report.commands import command
from ranktrace._analyzer.report.examined import examined
from ranktrace._analyzer.report.html.data import page_data
from ranktrace._analyzer.report.html.divergence import between_replicas
from ranktrace._analyzer.report.html.escaping import printable, script_data
from ranktrace._analyzer.report.labels import clipped, ranks_label
from ranktrace._analyzer.report.layout import facts, layout, script_of, whereabouts_table
from ranktrace._analyzer.report.replayed import describe_run_or_replay, replayed
from ranktrace._analyzer.report.side_by_side import side_by_side
from ranktrace._analyzer.run import Run, Status
from ranktrace._analyzer.verdicts import Checked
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
    run: Run, verdict: Verdict, against: Sequence[Run] = (), others: Sequence[Checked] = ()
) -> str:
    """`others` are the run's other attempts, of which the page has only the findings."""
    checked = [Checked(run, verdict), *others]
    shown, apart, replay = cards(run, verdict), between_replicas(run), replayed(run)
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
        failure=failure(run),
        whereabouts=None if run.status == Status.COMPLETE or replay else whereabouts_table(run),
        cards=shown,
        verdict=verdict,
        check_command=check_command(run, verdict),
        examined=examined(run, verdict),
        divergence=apart,
        beside=beside,
        has_distances=bool(data["against"]),
        replay=replay,
        has_curves=bool(data["curves"]),
        layout=layout(run),
        facts=facts(run),
        data=script_data(data),
        style=style,
        script=script,
        policy=_policy(style, script),
        licence=(_ASSETS / "uplot" / "LICENSE").read_text(encoding="utf-8"),
    )


def _other_attempts(others: Sequence[Checked]) -> list[tuple[int, list[Card], str]]:
    """Of those with findings: the number, the gravest findings, and the command for its report."""
    faulty = [each for each in others if each.verdict.findings]
    return [
        (run.attempt, cards(run, verdict)[:_MOST_OF_OTHERS], command("report", run))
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
        clipped=clipped,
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
