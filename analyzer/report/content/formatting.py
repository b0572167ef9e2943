"""Texts for a report: of bounded length, since it has a bounded size, and with nothing unseen."""

import shlex
from collections.abc import Collection, Sequence
from pathlib import PurePosixPath

from ranktrace._analyzer.words import counted, span_of_ranks

_MOST_SPANS = 6
_CONTROLS = [*range(9), *range(11, 32), *range(127, 160)]
_BIDIRECTIONAL = [*range(0x202A, 0x202F), *range(0x2066, 0x206A)]
_SURROGATES = range(0xD800, 0xE000)  # from file names that are not UTF-8
_VISIBLE = dict.fromkeys([*_CONTROLS, *_BIDIRECTIONAL, *_SURROGATES], "\ufffd")


def replace_control_characters(text: str) -> str:
    """Tabs and line ends stay."""
    return text.translate(_VISIBLE)


def truncated(text: str, most: int = 200) -> str:
    return text if len(text) <= most else f"{text[: most - 1]}…"


def short_command(command: Sequence[str], most: int) -> str:
    """A launcher's options are long, and much the same in every run."""
    start = next((index for index, word in enumerate(command) if word.endswith(".py")), 0)
    return truncated(shlex.join([PurePosixPath(command[start]).name, *command[start + 1 :]]), most)


def ranks_label(ranks: Collection[int]) -> str:
    """`ranks 0-3`, or `ranks 0, 8, 16, … (128 ranks)`."""
    spans = span_of_ranks(ranks).split(", ")
    if len(spans) <= _MOST_SPANS:
        return ", ".join(spans)
    return f"{', '.join(spans[:3])}, … ({counted(len(ranks), 'rank')})"
