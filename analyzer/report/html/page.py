"""Gathers the parts of the page and fills the template."""

import base64
import hashlib
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from ...check import Verdict
from ...run import Run, Status
from ...words import counted, some_of
from ..commands import command
from ..describe import describe_effect, describe_run
from .curves import curves
from .divergence import divergence
from .escaping import script_data, visible
from .labels import clipped, ranks_label
from .layout import facts, layout, whereabouts
from .timelines import timelines
from .verdict import applied_rules, cards, failure, headline, skipped_rules

_ASSETS = Path(__file__).parent / "assets"
_STYLES = ["uplot/uPlot.min.css", "page.css", "plots.css"]
_SCRIPTS = [
    "uplot/uPlot.iife.min.js",
    "common.js",
    "charts.js",
    "heatmap.js",
    "lanes.js",
    "timeline.js",
    "main.js",
]


def render(run: Run, verdict: Verdict) -> str:
    shown, apart = cards(run, verdict), divergence(run)
    findings = [card.finding for card in shown]
    maps = apart.plots["heatmap"]["maps"] if apart.plots else []
    data = {
        "findings": [
            {"rule": f.rule, "severity": f.severity, "step": f.step, "message": clipped(f.message)}
            for f in findings
        ],
        "divergence": apart.plots,
        "curves": curves(run, {rank for finding in findings for rank in finding.blame}),
        "timelines": timelines(run, findings, [step for each in maps for step in each["targets"]]),
        "hasPeers": len(run.ranks) > 1,
        "isComplete": run.status == Status.COMPLETE,
        "showCommand": command("show", run, "--step"),
    }
    style, script = _joined(_STYLES), _joined(_SCRIPTS)
    template = _templates().get_template("page.html")
    return template.render(
        run=run,
        summary=describe_run(run),
        headline=headline(run, verdict),
        failure=failure(run),
        whereabouts=None if run.status == Status.COMPLETE else whereabouts(run),
        cards=shown,
        omitted_findings=len(verdict.findings) - len(shown),
        check_command=command("check", run),
        applied=applied_rules(verdict),
        skipped=skipped_rules(verdict),
        divergence=apart,
        has_curves=bool(data["curves"]),
        layout=layout(run),
        facts=facts(run),
        data=script_data(data),
        style=style,
        script=script,
        policy=_policy(style, script),
        licence=(_ASSETS / "uplot" / "LICENSE").read_text(encoding="utf-8"),
    )


def _templates() -> Environment:
    templates = Environment(
        loader=FileSystemLoader(_ASSETS),
        autoescape=True,
        finalize=visible,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(
        describe_effect=describe_effect,
        clipped=clipped,
        counted=counted,
        ranks=ranks_label,
        some_of=some_of,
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
