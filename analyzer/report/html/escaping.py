"""Keeps whatever a trace says from acting as markup, as script or as an invisible control."""

import json

from markupsafe import Markup

from ranktrace._analyzer.report.content.formatting import replace_control_characters


def printable(value: object) -> object:
    """Replace control characters in all that a template prints. Jinja then escapes the result.

    `Markup` is our own, and passes unchanged.
    """
    if isinstance(value, Markup):
        return value
    return replace_control_characters(str(value))


def script_data(value: object) -> Markup:
    """Return `value` as strict JSON in which no `<` can end the `<script>` that holds it."""
    text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    return Markup(replace_control_characters(text).replace("<", "\\u003c"))
