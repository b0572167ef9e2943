"""Replaces the secrets in a configuration file with placeholders, and puts them back.

The recorder stores small configuration files with the source. A replay that runs a stored copy
needs its secrets again, and takes them from the file as it is today.
"""

import hashlib
import re
from collections.abc import Iterator, Mapping

from ranktrace._tracer.format.secrets import credentials
from ranktrace._tracer.format.secrets.config_values import ConfigValue, values_by_key, values_in
from ranktrace._tracer.format.secrets.credentials import PLACEHOLDER_PREFIX, SecretSpan
from ranktrace._tracer.format.secrets.redaction import Secrets, matches_redacted, reveal

LARGEST_CONFIG = 64 << 10  # bytes; a larger file is data, and is not stored
_NUMBER = re.compile(r"[-+]?[0-9_.]+(?:[eE][-+]?[0-9]+)?[kKmMbB]?")
_COMMENT = re.compile(r"(?:^|[ \t])#+(.*)", re.MULTILINE)
# A password may look like a path or an option, which under other names is no secret.
_PASSWORD_KEY = re.compile(r".*(?:pass(?:word|wd|phrase)|secret[_-]?(?:access[_-]?)?key)", re.I)
_SHORT_PASSWORD_KEY = re.compile(r"pwd?", re.IGNORECASE)  # unless it is the working directory
_NO_PASSWORD = re.compile(
    rf"|null|none|true|false|~|\$\{{.*\}}|.*{PLACEHOLDER_PREFIX}.*", re.IGNORECASE
)
# Whoever has a webhook's address can post to it.
_WEBHOOK = re.compile(r".*hook.*=https?://[^/]+/.+", re.IGNORECASE)
# OmegaConf's ${oc.env:NAME,default} and the shell's ${NAME:-default}
_WITH_DEFAULT = re.compile(r"\$\{(?:oc\.env:\w+, *|\w+:-)(.+)\}")


def without_secrets(text: str, file: str, secrets: Secrets) -> str:
    """Return a file's text with placeholders. `secrets` learns them, to hide them in messages."""
    found = [_resolve_alias(span, text, file) for span in _secrets_by_key(text, file)]
    return secrets.hide_found(text, [*filter(None, found), *_secrets_in_comments(text, file)])


def config_hash(text: str, file: str) -> str:
    """Hash a file without its secrets, since a hash of the whole would let anyone test guesses."""
    return hashlib.sha256(without_secrets(text, file, Secrets()).encode()).hexdigest()


def with_secrets(
    text: str, file: str, today: str, known: Mapping[str, str]
) -> tuple[str, list[str]]:
    """Take each secret from `known`, by placeholder, or else from the same key of `today`'s text.

    Return the text, and the values in it that still have a placeholder.
    """
    text = reveal(text, known)
    values = values_in(text, file)
    todays_values = values_by_key(today, file)
    pieces = []
    lacking = []
    copied_up_to = 0
    for value in values:
        if PLACEHOLDER_PREFIX not in value.text:
            continue
        todays_text = _todays_text(value, values, todays_values)
        if todays_text is None:
            lacking.append(value.text)
        else:
            pieces += [text[copied_up_to : value.start], todays_text]
            copied_up_to = value.stop
    pieces.append(text[copied_up_to:])
    return "".join(pieces), lacking


def _todays_text(
    redacted: ConfigValue, stored_values: list[ConfigValue], todays_values: dict[str, list[str]]
) -> str | None:
    """Return today's value at the same key and place in its list, if it fits the redacted one."""
    siblings = [value for value in stored_values if value.keys == redacted.keys]
    candidates = todays_values.get(".".join(redacted.keys), [])
    if len(candidates) != len(siblings):
        return None
    candidate = candidates[siblings.index(redacted)]
    if matches_redacted([_unquoted(redacted).text], [candidate.strip("\"'")]):
        return candidate
    return None


def _resolve_alias(span: SecretSpan, text: str, file: str) -> SecretSpan | None:
    """For YAML's `password: *shared`, the secret is the value that follows `&shared`."""
    value_text = text[span.start : span.stop]
    if not value_text.startswith("*"):
        return span
    anchor = re.search(rf"&{re.escape(value_text[1:])}\s", text[: span.start])
    if anchor is None:
        return span
    for value in map(_unquoted, values_in(text, file)):
        if value.start >= anchor.end():
            return SecretSpan(value.start, value.stop, span.name)
    return None


def _secrets_in_comments(text: str, file: str) -> Iterator[SecretSpan]:
    """A comment may be a setting that was commented out."""
    for comment in _COMMENT.finditer(text):
        for span in _secrets_by_key(comment[1], file):
            is_prose = " " in comment[1][span.start : span.stop]  # whose words must stay
            if not is_prose:
                yield span.shifted(comment.start(1))


def _secrets_by_key(text: str, file: str) -> Iterator[SecretSpan]:
    previous = None
    for value in map(_unquoted, values_in(text, file)):
        keys = value.keys
        if previous and _is_named_by(value, previous):
            keys = (previous.text,)
        start, stop = value.start, value.stop
        if default := _WITH_DEFAULT.fullmatch(text, start, stop):
            start, stop = default.span(1)
        if name := _name_of_secret(keys, text[start:stop]):
            yield SecretSpan(start, stop, name)
        previous = value


def _is_named_by(value: ConfigValue, previous: ConfigValue) -> bool:
    """Return whether the value before this one serves as its key."""
    if value.key == "value" and previous.key in ("name", "key"):
        return True  # a list of variables, as in Kubernetes
    return previous.keys == value.keys and previous.text.startswith("--")  # a list of arguments


def _name_of_secret(keys: tuple[str, ...], text: str) -> str | None:
    """Return the name for the placeholder if `text` is a secret under these keys."""
    if not keys:
        return None
    key = keys[-1]
    if _PASSWORD_KEY.fullmatch(key) and not _NO_PASSWORD.fullmatch(text):
        return key
    if _SHORT_PASSWORD_KEY.fullmatch(key) and credentials.is_secret("password", text):
        return key
    if credentials.is_key_of_service(key, text):
        return key
    if PLACEHOLDER_PREFIX not in text and _WEBHOOK.fullmatch(f"{'.'.join(keys[-2:])}={text}"):
        return key
    for name in (key, "_".join(keys[-2:])):  # the second for `wandb: {key: ...}`
        if credentials.is_secret(name, text):
            return name
    if _NUMBER.fullmatch(text):  # as in `max_tokens: 100000000`
        return None
    if any(credentials.is_group_of_secrets(section, text) for section in keys):
        return key
    return None


def _unquoted(value: ConfigValue) -> ConfigValue:
    for quote in ('"""', "'''", '"', "'"):
        size = len(quote)
        text = value.text
        if len(text) >= 2 * size and text.startswith(quote) and text.endswith(quote):
            return ConfigValue(value.keys, value.start + size, value.stop - size, text[size:-size])
    return value
