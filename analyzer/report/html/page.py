"""Fills the template."""

from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from ...check import Verdict
from ...run import Run
from .escaping import visible

_ASSETS = Path(__file__).parent / "assets"


def render(run: Run, verdict: Verdict) -> str:
    templates = Environment(
        loader=FileSystemLoader(_ASSETS),
        autoescape=True,
        finalize=visible,
        undefined=StrictUndefined,
    )
    return templates.get_template("page.html").render(run=run, verdict=verdict)
