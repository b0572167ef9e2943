"""Keeps whatever a trace says from acting as markup, as script or as an invisible control."""

import json

from markupsafe import Markup

from ranktrace._analyzer.report.content.formatting import replace_control_characters


def printable(value: object) -> object:
    """For everything that a template prints. Jinja then escapes what is not yet `Markup`."""
    return value if isinstance(value, Markup) else replace_control_characters(str(value))


def script_data(value: object) -> Markup:
    """Strict JSON in which no `<` can end the element that holds it."""
    text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    return Markup(replace_control_characters(text).replace("<", "\\u003c"))
