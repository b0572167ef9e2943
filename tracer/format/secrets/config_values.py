"""Finds the values in the text of a YAML, JSON or TOML file, with their keys and positions.

No parser does that job here: `json` and `tomllib` give no positions, and importing a YAML library
into the user's process would change it. This scanner accepts any text, valid or not.
"""

import re
from typing import NamedTuple

_QUOTED = r""""(?:[^"\\]|\\.)*+"|'(?:[^']|'')*+\'"""
_SKIPPED = re.compile(r"(?:[\s\ufeff]|#[^\n]*)*+")
_STRING = re.compile(rf'''"""(?:[^\\]|\\.)*?"{{3,5}}|\'\'\'.*?'{{3,5}}|{_QUOTED}''', re.DOTALL)
_PLAIN_IN_BRACKETS = re.compile(r"(?:\$\{[^}\n]{0,200}\}|[^\s,\]}]|[ \t]++(?![#,\]}\r\n]))++")
_REST_OF_LINE = re.compile(r"(?:\S|[ \t]++(?![#\r\n]))++")

_TOML_KEY = re.compile(r"""((?:[\w. -]|"[^"\n]*"|'[^'\n]*'){1,200}+)\t*=""")
_TOML_TABLE = re.compile(r"\[\[?([^\]\n]{0,200})\]\]?")

_YAML_KEY = re.compile(rf"({_QUOTED})\s*:|([^\s\"'\[\]{{}},][^\n#,\]}}]{{0,200}}?):(?=\s|$)")
# Dashes of lists, document markers, anchors and tags.
_YAML_MARK = re.compile(r"(?:-|---|[&!][^\s,\]}]*)(?=\s)")
_YAML_BLOCK = re.compile(r"[|>][-+0-9]{0,2}[ \t]*(?:#[^\n]*)?\r?(?=\n)")
_NEXT_LINE = re.compile(r"(?:[ \t\r]*\n)++( *)[^\r\n]*")


class ConfigValue(NamedTuple):
    """A string, number or the like. The items of a list share their keys."""

    keys: tuple[str, ...]  # from the outermost
    start: int
    stop: int  # its quotes are included
    text: str

    @property
    def key(self) -> str | None:
        """The innermost key."""
        return self.keys[-1] if self.keys else None


def values_in(text: str, file: str) -> list[ConfigValue]:
    """Return a text's values in order. The file's name gives the format; JSON is read as YAML."""
    return _Scanner(text, is_toml=file.lower().endswith(".toml")).scan()


def values_by_key(text: str, file: str) -> dict[str, list[str]]:
    """Return the texts of the values by their dotted keys, such as `optimizer.lr`."""
    values: dict[str, list[str]] = {}
    for value in values_in(text, file):
        values.setdefault(".".join(value.keys), []).append(value.text)
    return values


class _OpenKey(NamedTuple):
    """A key whose value has not ended yet."""

    column: int  # a later key at this column or left of it closes it
    name: str


class _Scanner:
    """Goes through a text once. Each `_take` method moves past its token, if that comes next."""

    def __init__(self, text: str, *, is_toml: bool) -> None:
        self._text = text
        self._is_toml = is_toml
        self._position = 0
        self._keys: list[_OpenKey] = []
        self._brackets: list[int] = []  # how many keys were open at each open bracket
        self._values: list[ConfigValue] = []

    def scan(self) -> list[ConfigValue]:
        while True:
            self._take(_SKIPPED)
            if self._position >= len(self._text):
                return self._values
            if not (self._take_toml_table() or self._take_punctuation() or self._take_key()):
                self._take_value()

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        match = pattern.match(self._text, self._position)
        if match:
            self._position = match.end()
        return match

    def _line_start(self) -> int:
        return self._text.rfind("\n", 0, self._position) + 1

    def _take_toml_table(self) -> bool:
        if not self._is_toml or self._brackets:
            return False
        if self._text[self._line_start() : self._position].strip(" \t\ufeff"):
            return False
        table = self._take(_TOML_TABLE)
        if table is None:
            return False
        self._keys = [_OpenKey(-1, table[1].strip())]  # only the next table closes it
        return True

    def _take_punctuation(self) -> bool:
        character = self._text[self._position]
        if character in "[{":
            self._brackets.append(len(self._keys))
        elif character in ",]}" and self._brackets:
            del self._keys[self._brackets[-1] :]
            if character != ",":
                self._brackets.pop()
        else:
            return not self._is_toml and bool(self._take(_YAML_MARK))
        self._position += 1
        return True

    def _take_key(self) -> bool:
        if self._is_toml:
            column = 0
            key = self._take(_TOML_KEY)
        else:
            column = self._position - self._line_start()
            key = self._take(_YAML_KEY)
        if key is None:
            return False
        while not self._brackets and self._keys and self._keys[-1].column >= column:
            self._keys.pop()
        name = key[key.lastindex or 0].strip().strip("\"'")
        self._keys.append(_OpenKey(column, name))
        return True

    def _take_value(self) -> None:
        start = self._position
        if not self._is_toml and not self._brackets and self._take(_YAML_BLOCK):
            start = self._position
            self._take_indented_lines()
        elif not self._take(_STRING):
            self._take(_PLAIN_IN_BRACKETS if self._brackets else _REST_OF_LINE)
        taken = self._text[start : self._position]
        if text := taken.strip():
            start += len(taken) - len(taken.lstrip())
            keys = tuple(key.name for key in self._keys)
            self._values.append(ConfigValue(keys, start, start + len(text), text))

    def _take_indented_lines(self) -> None:
        key_column = self._keys[-1].column if self._keys else -1
        while line := _NEXT_LINE.match(self._text, self._position):
            indentation = len(line[1])
            if indentation <= key_column:
                return
            self._position = line.end()
