"""Gathers the parts of the HTML report, fills the template, and writes the file."""

import base64
import hashlib
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from ranktrace._analyzer.check.attempts import CheckedAttempt
from ranktrace._analyzer.check.engine import CheckResult
from ranktrace._analyzer.check.finding import Finding
from ranktrace._analyzer.report.content.attempts import attempts_table, overall_headline
from ranktrace._analyzer.report.content.findings import (
    FindingCard,
    check_command,
    exception_card,
    finding_cards,
)
from ranktrace._analyzer.report.content.formatting import ranks_label, trace_command, truncated
from ranktrace._analyzer.report.content.replay import (
    ReplaySummary,
    describe_run_or_replay,
    summarize_replay,
)
from ranktrace._analyzer.report.content.rule_coverage import rule_coverage
from ranktrace._analyzer.report.content.run import (
    describe_script,
    last_positions_table,
    layout_tables,
    run_facts,
)
from ranktrace._analyzer.report.content.side_by_side import SideBySide, side_by_side
from ranktrace._analyzer.report.html.curves import curves
from ranktrace._analyzer.report.html.distances import (
    ReplicaDistances,
    between_replicas,
    between_runs,
)
from ranktrace._analyzer.report.html.escaping import printable, script_data
from ranktrace._analyzer.report.html.heatmap import heatmap_targets
from ranktrace._analyzer.report.html.timelines import timelines
from ranktrace._analyzer.report.json import Json
from ranktrace._analyzer.trace.output_file import atomic_output
from ranktrace._analyzer.trace.run import Run, RunStatus
from ranktrace._analyzer.words import counted, some_of, span_of

_ASSETS = Path(__file__).parent / "assets"
_STYLES = ["uplot/uPlot.min.css", "page.css", "plots.css"]
# These are joined into one script, in this order.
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
_MAX_OTHER_ATTEMPTS = 5
_MAX_FINDINGS_OF_OTHER_ATTEMPT = 5


class _OtherAttempt(NamedTuple):
    """What the page shows of an attempt that it is not about."""

    number: int
    cards: list[FindingCard]
    report_command: str


def write_report(
    run: Run,
    result: CheckResult,
    path: Path,
    against: Sequence[Run] = (),
    attempts: Sequence[CheckedAttempt] = (),
) -> None:
    """Write the page to `path`. Raise `TraceError` if that cannot be written, or is part of a run.

    `against` are the good runs, and `attempts` the other attempts of `run`.
    """
    good_paths = [good.path for good in against]
    with atomic_output(path, run.path, "report.html", others=good_paths) as file:
        file.write(render(run, result, against, attempts).encode())


def render(
    run: Run,
    result: CheckResult,
    against: Sequence[Run] = (),
    others: Sequence[CheckedAttempt] = (),
) -> str:
    """Return the page. Of the run's `others` attempts it shows only the findings."""
    attempts = [CheckedAttempt(run, result), *others]
    cards = finding_cards(run, result)
    replica_distances = between_replicas(run)
    replay = summarize_replay(run)
    beside = side_by_side(run, against[0]) if against else None
    has_stopped_early = run.status != RunStatus.COMPLETE and not replay
    data = _script_input(run, [card.finding for card in cards], replica_distances, beside, replay)
    style = _concatenate_assets(_STYLES)
    script = _concatenate_assets(_SCRIPTS)
    template = _jinja_environment().get_template("page.html")
    return template.render(
        run=run,
        summary=describe_run_or_replay(run),
        script_name=describe_script(run),
        headline=overall_headline(attempts),
        attempts=attempts_table(attempts) if others else None,
        other_attempts=_other_attempts(others),
        failure=exception_card(run),
        last_positions=last_positions_table(run) if has_stopped_early else None,
        cards=cards,
        verdict=result,
        check_command=check_command(run, result),
        examined=rule_coverage(run, result),
        divergence=replica_distances,
        beside=beside,
        has_distances=bool(data["against"]),
        replay=replay,
        has_curves=bool(data["curves"]),
        layout=layout_tables(run),
        facts=run_facts(run),
        data=script_data(data),
        style=style,
        script=script,
        policy=_content_security_policy(style, script),
        licence=(_ASSETS / "uplot" / "LICENSE").read_text(encoding="utf-8"),
    )


def _script_input(
    run: Run,
    findings: Sequence[Finding],
    replica_distances: ReplicaDistances,
    beside: SideBySide | None,
    replay: ReplaySummary | None,
) -> Json:
    """Return the data that the page's scripts draw, and know as `report`."""
    good = beside.good if beside else None
    good_run_plots = between_runs(beside.comparison) if beside and beside.comparison else None
    blamed = set(chain.from_iterable(finding.blame for finding in findings))
    fault = replay.fault.event if replay and replay.fault else None

    key_steps = []  # the page opens on the first of these
    if replay:
        key_steps.append(replay.step)
    if findings:
        key_steps.append(findings[0].step)
    if beside and beside.step is not None:
        key_steps.append(beside.step)

    linked_steps = [replica_distances.first_step or 0]
    for finding in findings:
        linked_steps += [effect.step for effect in finding.effects]
    for plots in (good_run_plots, replica_distances.plots):
        if plots:
            linked_steps += heatmap_targets(plots["heatmap"])

    return {
        "findings": [_finding_summary(finding) for finding in findings],
        "divergence": replica_distances.plots,
        "against": good_run_plots,
        "curves": curves(run, blamed, good),
        "timelines": timelines(run, findings, key_steps, linked_steps, good, fault),
        "firstStep": key_steps[0] if key_steps else None,
        "hasPeers": len(run.ranks) > 1,
        "goodHasPeers": good is not None and len(good.ranks) > 1,
        "isComplete": run.status == RunStatus.COMPLETE,
        "showCommand": trace_command("show", run, "--step"),
    }


def _finding_summary(finding: Finding) -> Json:
    return {
        "rule": finding.rule,
        "severity": finding.severity,
        "step": finding.step,
        "message": truncated(finding.message),
    }


def _other_attempts(others: Sequence[CheckedAttempt]) -> list[_OtherAttempt]:
    """Return the gravest findings of the other attempts that have any."""
    faulty = [each for each in others if each.verdict.findings]
    shown = []
    for run, result in faulty[:_MAX_OTHER_ATTEMPTS]:
        cards = finding_cards(run, result)[:_MAX_FINDINGS_OF_OTHER_ATTEMPT]
        shown.append(_OtherAttempt(run.attempt, cards, trace_command("report", run)))
    return shown


def _jinja_environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(_ASSETS),
        autoescape=True,
        finalize=printable,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        truncated=truncated,
        counted=counted,
        ranks=ranks_label,
        some_of=some_of,
        span_of=span_of,
    )
    return environment


def _concatenate_assets(names: list[str]) -> Markup:
    return Markup("\n".join((_ASSETS / name).read_text(encoding="utf-8") for name in names))


def _content_security_policy(style: str, script: str) -> str:
    """Return a policy that lets the browser load nothing, and use only this style and script."""
    return (
        f"default-src 'none'; script-src {_hash_source(script)}; style-src {_hash_source(style)}; "
        "img-src data:; base-uri 'none'; form-action 'none'"
    )


def _hash_source(text: str) -> str:
    digest = hashlib.sha256(text.encode()).digest()
    return f"'sha256-{base64.b64encode(digest).decode()}'"
