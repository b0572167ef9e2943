"""Keeps whatever a trace says from acting as markup, as script or as an invisible control."""

import json

from markupsafe import Markup

_CONTROLS = [*range(9), *range(11, 32), *range(127, 160)]
_BIDIRECTIONAL = [*range(0x202A, 0x202F), *range(0x2066, 0x206A)]
_SURROGATES = range(0xD800, 0xE000)  # from file names that are not UTF-8
_VISIBLE = dict.fromkeys([*_CONTROLS, *_BIDIRECTIONAL, *_SURROGATES], "\ufffd")


def visible(value: object) -> object:
    """For everything that a template prints. Jinja then escapes what is not yet `Markup`."""
    return value if isinstance(value, Markup) else str(value).translate(_VISIBLE)


def script_data(value: object) -> Markup:
    """Strict JSON in which no `<` can end the element that holds it."""
    text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    return Markup(text.translate(_VISIBLE).replace("<", "\\u003c"))
