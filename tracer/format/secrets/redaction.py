"""Replaces secrets with placeholders such as REDACTED_HF_TOKEN, and puts them back.

credentials.py finds a secret where its name or shape gives it away. `Secrets` remembers each one,
so that it is also hidden where it turns up again without a name, as in an exception's message.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeGuard
from urllib.parse import quote, unquote

from ranktrace._tracer.format.secrets import credentials
from ranktrace._tracer.format.secrets.credentials import PLACEHOLDER_PREFIX, SecretSpan

PLACEHOLDER = re.compile(rf"{PLACEHOLDER_PREFIX}[A-Z0-9_]+")
# A shorter secret may be part of an ordinary word by chance, so it must stand alone to be hidden.
_LONG_ENOUGH_TO_STAND_INSIDE_A_WORD = 12

# The keys of notes and of events' details under which a secret may stand, by what they hold.
_COMMAND_KEYS = {"command", "argv"}
_PROSE_KEYS = {"message", "cause", "job"}
_CODE_KEYS = {"text", "path"}
_NESTED_KEYS = {"founder", "fault"}
_USUAL_KEYS = frozenset({"environment", *_COMMAND_KEYS, *_PROSE_KEYS, *_CODE_KEYS, *_NESTED_KEYS})
_HYPERPARAMETER_KEYS = {"groups", "groups_after"}  # in every step, so only if a secret is known
QUOTING_KEYS = _USUAL_KEYS | _HYPERPARAMETER_KEYS


class Secrets:
    """The secrets that were seen so far, and the methods that hide them and any new ones.

    Hiding what is hidden already changes nothing.
    """

    def __init__(self, values: Mapping[str, str] | None = None) -> None:
        self.values = dict(values or {})  # by the placeholders that were handed out
        self._placeholders = {value: placeholder for placeholder, value in self.values.items()}
        self._names: dict[str, str] = {}  # by the spellings of secrets to look for in any text
        self._last_numbers: dict[str, int] = {}  # as in REDACTED_TOKEN_2, by what precedes them
        self._foreign_placeholders: set[str] = set()  # those that stood in a command already
        for placeholder, value in self.values.items():
            self._remember(value, placeholder)

    def learn(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        """Remember the secrets of a command and its environment, without hiding anything yet."""
        self._foreign_placeholders.update(placeholders_in([*environment.values(), *command]))
        for name, value in list(environment.items()):  # another thread may change os.environ
            variable = f"{name}={value}"
            self._remember_spans(variable, credentials.in_word(variable))
        for word, spans in zip(command, credentials.in_command(command), strict=True):
            self._remember_spans(word, spans)

    def learn_from(self, note: Any) -> None:
        """Remember the secrets in the note of a launch or a process, which may be any JSON.

        The recorder hides secrets as it writes, but a trace that is packed may come from a version
        that knew fewer of them.
        """
        if not isinstance(note, dict):
            return
        for process in (note, note.get("founder")):
            if not isinstance(process, dict):
                continue
            command = process.get("command", process.get("argv"))
            environment = process.get("environment")
            self.learn(
                command if _is_list_of_texts(command) else (),
                environment if _is_environment(environment) else {},
            )

    def hide(self, text: str) -> str:
        """Hide the secrets in a message."""
        return self._replace(text, credentials.in_text(text))

    def hide_in_code(self, text: str) -> str:
        """Hide those in source code, a name or a path, where what follows `token=` says nothing."""
        return self._replace(text, credentials.by_shape(text))

    def hide_found(self, text: str, found: Sequence[SecretSpan]) -> str:
        """Do as `hide`, with more secrets that the caller has found. Those are remembered."""
        self._remember_spans(text, found)
        return self._replace(text, [*found, *credentials.in_text(text)])

    def hide_command(self, words: Sequence[str]) -> list[str]:
        """Hide the secrets in a command's words, and remember them."""
        self.learn(words, {})
        return list(map(self._replace, words, credentials.in_command(words)))

    def hide_environment(self, environment: Mapping[str, str]) -> dict[str, str]:
        """Hide the secrets in the values of variables."""
        return {name: self._hide_variable(name, value) for name, value in environment.items()}

    def hide_in_fields(self, fields: Any) -> Any:
        """Hide those in a note or an event's details. Without such keys, return the same object."""
        keys = QUOTING_KEYS if self._names else _USUAL_KEYS
        if not isinstance(fields, dict) or keys.isdisjoint(fields):
            return fields
        return {key: self._hide_field(key, value) for key, value in fields.items()}

    def hide_everywhere(self, value: Any) -> Any:
        """Hide the secrets in all strings of some JSON, but for its keys."""
        if isinstance(value, dict):
            return {key: self.hide_everywhere(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.hide_everywhere, value))
        if isinstance(value, str):
            return self.hide_in_code(value)
        return value

    def _hide_field(self, key: str, value: Any) -> Any:
        if key in _PROSE_KEYS and isinstance(value, str):
            return self.hide(value)
        if key in _CODE_KEYS and isinstance(value, str):
            return self.hide_in_code(value)
        if key in _COMMAND_KEYS and _is_list_of_texts(value):
            return self.hide_command(value)
        if key == "environment" and _is_environment(value):
            return self.hide_environment(value)
        if key in _HYPERPARAMETER_KEYS:
            return self.hide_everywhere(value)
        if key in _NESTED_KEYS and isinstance(value, dict):
            return self._hide_nested(value)
        return value

    def _hide_nested(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Go one level down and no further, as real notes do."""
        hidden = dict(fields)
        for key, value in fields.items():
            if key not in _NESTED_KEYS:
                hidden[key] = self._hide_field(key, value)
        return hidden

    def _hide_variable(self, name: str, value: str) -> str:
        value_start = len(f"{name}=")
        spans = credentials.in_word(f"{name}={value}")
        in_value = [span.shifted(-value_start) for span in spans if span.start >= value_start]
        return self._replace(value, in_value)

    def _remember_spans(self, text: str, spans: Iterable[SecretSpan]) -> None:
        for span in spans:
            self._remember(text[span.start : span.stop], span.name)

    def _remember(self, value: str, name: str) -> None:
        """Remember a secret, also as a URL, JSON or a `repr` would spell it."""
        if value in self._names or not credentials.is_distinctive(value):
            return
        spellings = (
            value,
            unquote(value),
            quote(value, "", errors="replace"),
            json.dumps(value)[1:-1],
            repr(value)[1:-1],
        )
        for spelling in spellings:
            if credentials.is_distinctive(spelling):
                self._names.setdefault(spelling, name)

    def _remembered_in(self, text: str) -> Iterator[SecretSpan]:
        for value, name in list(self._names.items()):  # another thread may add some
            start = text.find(value)
            while start >= 0:
                stop = start + len(value)
                is_in_a_word = text[start - 1 : start].isalnum() or text[stop : stop + 1].isalnum()
                if not is_in_a_word or len(value) >= _LONG_ENOUGH_TO_STAND_INSIDE_A_WORD:
                    yield SecretSpan(start, stop, name)
                start = text.find(value, stop)

    def _replace(self, text: str, found: Iterable[SecretSpan]) -> str:
        """Replace the secrets that were `found`, and all remembered ones."""
        placeholders = [range(*match.span()) for match in PLACEHOLDER.finditer(text)]
        spans = []
        for span in self._remembered_in(text):
            if not any(span.start in placeholder for placeholder in placeholders):
                spans.append(span)
        pieces = []
        copied_up_to = 0
        for start, stop, name in _merge_overlapping([*spans, *found]):
            pieces += [text[copied_up_to:start], self._placeholder(text[start:stop], name)]
            copied_up_to = stop
        pieces.append(text[copied_up_to:])
        return "".join(pieces)

    def _placeholder(self, value: str, name: str) -> str:
        """Return a secret's placeholder. A second secret with the same name gets a number."""
        if value not in self._placeholders:
            stem = placeholder_for(name)
            placeholder = stem
            while placeholder in self.values or placeholder in self._foreign_placeholders:
                self._last_numbers[stem] = self._last_numbers.get(stem, 1) + 1
                placeholder = f"{stem}_{self._last_numbers[stem]}"
            self.values[placeholder] = value
            self._placeholders[value] = placeholder
        return self._placeholders[value]


def placeholder_for(name: str) -> str:
    """Return the placeholder for a secret of this name: REDACTED_API_KEY for `api-key`."""
    words = re.sub(r"[^A-Z0-9]+", "_", name.removeprefix(PLACEHOLDER_PREFIX).upper())
    return PLACEHOLDER_PREFIX + words.strip("_")


def placeholders_in(texts: Iterable[str]) -> list[str]:
    """Return the distinct placeholders in some texts, in the order in which they appear."""
    found = []
    for text in texts:
        found += PLACEHOLDER.findall(text)
    return list(dict.fromkeys(found))


def reveal(text: str, values: Mapping[str, str]) -> str:
    """Put secrets back in place of their placeholders. A placeholder that `values` lacks stays."""

    def revealed(match: re.Match[str]) -> str:
        word = match[0]  # which may run on into what followed the secret
        candidates = [placeholder for placeholder in values if word.startswith(placeholder)]
        if not candidates:
            return word
        placeholder = max(candidates, key=len)
        rest = word.removeprefix(placeholder)
        if re.fullmatch(r"_[0-9]+", rest):  # another secret of the same name
            return word
        return values[placeholder] + rest

    return PLACEHOLDER.sub(revealed, text)


def matches_redacted(hidden: Sequence[str], words: Sequence[str]) -> bool:
    """Return whether `words` are the `hidden` ones, with any secrets for their placeholders."""
    if len(hidden) != len(words):
        return False
    for hidden_word, word in zip(hidden, words, strict=True):
        pattern = ".+".join(map(re.escape, PLACEHOLDER.split(hidden_word)))
        if not re.fullmatch(pattern, word, re.DOTALL):
            return False
    return True


def _merge_overlapping(spans: list[SecretSpan]) -> list[SecretSpan]:
    """Sort spans, and make one of those that overlap. It is named after the first and longest."""
    merged: list[SecretSpan] = []
    for span in sorted(spans, key=lambda span: (span.start, -span.stop)):
        if merged and span.start < merged[-1].stop:
            merged[-1] = merged[-1]._replace(stop=max(span.stop, merged[-1].stop))
        else:
            merged.append(span)
    return merged


def _is_list_of_texts(value: Any) -> TypeGuard[list[str]]:
    return isinstance(value, list) and all(isinstance(word, str) for word in value)


def _is_environment(value: Any) -> TypeGuard[dict[str, str]]:
    return isinstance(value, dict) and _is_list_of_texts(list(value.values()))
