"""Replaces secrets with placeholders such as REDACTED_HF_TOKEN, and puts them back."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeGuard
from urllib.parse import quote, unquote

from ranktrace._tracer.format.secrets import credentials
from ranktrace._tracer.format.secrets.credentials import PLACEHOLDER_PREFIX, SecretSpan

_PLACEHOLDER = re.compile(rf"{PLACEHOLDER_PREFIX}[A-Z0-9_]+")
_LONG_ENOUGH_TO_STAND_INSIDE_A_WORD = 12
# The keys of notes and of events' details under which a secret may stand.
_COMMANDS, _PROSE, _VERBATIM = {"command", "argv"}, {"message", "cause", "job"}, {"text", "path"}
_NESTED = {"founder", "fault"}
_USUAL_KEYS = frozenset({"environment", *_COMMANDS, *_PROSE, *_VERBATIM, *_NESTED})
_HYPERPARAMETERS = {"groups", "groups_after"}  # in every step, so searched only for known secrets
QUOTING_KEYS = _USUAL_KEYS | _HYPERPARAMETERS


class Secrets:
    """Those that it has come across. Hiding what is hidden already changes nothing."""

    def __init__(self, values: Mapping[str, str] | None = None) -> None:
        self.values = dict(values or {})  # by the placeholders that were handed out
        self._placeholders = {value: placeholder for placeholder, value in self.values.items()}
        self._names: dict[str, str] = {}  # of the values to look for in any text
        self._numbers: dict[str, int] = {}
        self._taken: set[str] = set()  # placeholders that stood in a command already
        for placeholder, value in self.values.items():
            self._remember(value, placeholder)

    def learn(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        """From now on their secrets are also recognised where nothing names them."""
        variables = [f"{name}={value}" for name, value in environment.items()]
        self._taken.update(placeholders_in([*environment.values(), *command]))
        found = [*map(credentials.in_word, variables), *credentials.in_command(command)]
        for word, secrets in zip([*variables, *command], found, strict=True):
            for start, stop, name in secrets:
                self._remember(word[start:stop], name)

    def learn_from(self, note: Any) -> None:
        """A note on a launch or a process. Early versions wrote those as they were."""
        for facts in (note, note.get("founder")) if isinstance(note, dict) else ():
            if isinstance(facts, dict):
                words, variables = facts.get("command", facts.get("argv")), facts.get("environment")
                self.learn(
                    words if _are_words(words) else (),
                    variables if _are_variables(variables) else {},
                )

    def hide(self, text: str) -> str:
        """In a message."""
        return self._replace(text, credentials.in_text(text))

    def hide_values(self, text: str) -> str:
        """In source code, a name or a path, where what follows `token=` says nothing."""
        return self._replace(text, credentials.by_shape(text))

    def hide_found(self, text: str, found: Sequence[SecretSpan]) -> str:
        """As `hide`, with more secrets that the caller has found. They are known from now on."""
        for start, stop, name in found:
            self._remember(text[start:stop], name)
        return self._replace(text, [*found, *credentials.in_text(text)])

    def hide_command(self, words: Sequence[str]) -> list[str]:
        self.learn(words, {})
        return list(map(self._replace, words, credentials.in_command(words)))

    def hide_environment(self, environment: Mapping[str, str]) -> dict[str, str]:
        return {name: self._hide_variable(name, value) for name, value in environment.items()}

    def hide_facts(self, facts: Any) -> Any:
        """In a note, or in an event's details."""
        keys = QUOTING_KEYS if self._names else _USUAL_KEYS
        if not isinstance(facts, dict) or keys.isdisjoint(facts):
            return facts
        return {key: self._hide_fact(key, value) for key, value in facts.items()}

    def hide_everywhere(self, value: Any) -> Any:
        """In all strings of some JSON."""
        if isinstance(value, dict):
            return {key: self.hide_everywhere(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.hide_everywhere, value))
        return self.hide_values(value) if isinstance(value, str) else value

    def _hide_fact(self, key: str, value: Any) -> Any:
        if key in _PROSE and isinstance(value, str):
            return self.hide(value)
        if key in _VERBATIM and isinstance(value, str):
            return self.hide_values(value)
        if key in _COMMANDS and _are_words(value):
            return self.hide_command(value)
        if key == "environment" and _are_variables(value):
            return self.hide_environment(value)
        if key in _HYPERPARAMETERS:
            return self.hide_everywhere(value)
        if key in _NESTED and isinstance(value, dict):
            return {k: v if k in _NESTED else self._hide_fact(k, v) for k, v in value.items()}
        return value

    def _hide_variable(self, name: str, value: str) -> str:
        shift, found = len(name) + 1, credentials.in_word(f"{name}={value}")
        inside = [SecretSpan(a - shift, b - shift, called) for a, b, called in found if a >= shift]
        return self._replace(value, inside)

    def _remember(self, value: str, name: str) -> None:
        if value not in self._names and credentials.is_distinctive(value):
            spelt = (quote(value, "", errors="replace"), json.dumps(value)[1:-1], repr(value)[1:-1])
            for each in filter(credentials.is_distinctive, (value, unquote(value), *spelt)):
                self._names.setdefault(each, name)

    def _known_in(self, text: str) -> Iterable[SecretSpan]:
        for value, name in list(self._names.items()):
            start = text.find(value)
            while start >= 0:
                stop = start + len(value)
                stands_alone = not (
                    text[start - 1 : start].isalnum() or text[stop : stop + 1].isalnum()
                )
                if stands_alone or len(value) >= _LONG_ENOUGH_TO_STAND_INSIDE_A_WORD:
                    yield SecretSpan(start, stop, name)
                start = text.find(value, stop)

    def _replace(self, text: str, found: Iterable[SecretSpan]) -> str:
        """Secrets that overlap become one."""
        taken = [match.span() for match in _PLACEHOLDER.finditer(text)]
        known = [k for k in self._known_in(text) if not any(a <= k.start < b for a, b in taken)]
        merged: list[SecretSpan] = []
        for each in sorted([*known, *found], key=lambda each: (each.start, -each.stop)):
            if merged and each.start < merged[-1].stop:
                merged[-1] = merged[-1]._replace(stop=max(each.stop, merged[-1].stop))
            else:
                merged.append(each)
        pieces, done = [], 0
        for start, stop, name in merged:
            pieces += [text[done:start], self._placeholder(text[start:stop], name)]
            done = stop
        return "".join([*pieces, text[done:]])

    def _placeholder(self, value: str, name: str) -> str:
        if value not in self._placeholders:
            placeholder = stem = placeholder_for(name)
            while placeholder in self.values or placeholder in self._taken:
                self._numbers[stem] = self._numbers.get(stem, 1) + 1
                placeholder = f"{stem}_{self._numbers[stem]}"
            self.values[placeholder], self._placeholders[value] = value, placeholder
        return self._placeholders[value]


def placeholder_for(name: str) -> str:
    return PLACEHOLDER_PREFIX + re.sub(
        r"[^A-Z0-9]+", "_", name.removeprefix(PLACEHOLDER_PREFIX).upper()
    ).strip("_")


def placeholders_in(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(each for text in texts for each in _PLACEHOLDER.findall(text)))


def reveal(text: str, values: Mapping[str, str]) -> str:
    """A placeholder that `values` lacks stays."""

    def value_of(match: re.Match[str]) -> str:
        word = match[0]  # which may run on into what followed the secret
        known = max((each for each in values if word.startswith(each)), key=len, default=None)
        is_another = known is None or re.fullmatch(r"_[0-9]+", word[len(known) :])
        return word if known is None or is_another else values[known] + word[len(known) :]

    return _PLACEHOLDER.sub(value_of, text)


def matches_redacted(hidden: Sequence[str], words: Sequence[str]) -> bool:
    """Whether a command is the hidden one, with any secrets in it."""
    patterns = (".+".join(map(re.escape, _PLACEHOLDER.split(word))) for word in hidden)
    return len(hidden) == len(words) and all(
        re.fullmatch(pattern, word, re.DOTALL)
        for pattern, word in zip(patterns, words, strict=True)
    )


def _are_words(value: Any) -> TypeGuard[list[str]]:
    return isinstance(value, list) and all(isinstance(word, str) for word in value)


def _are_variables(value: Any) -> TypeGuard[dict[str, str]]:
    return isinstance(value, dict) and _are_words(list(value.values()))
