"""Replaces the secrets in a configuration file with placeholders, and puts them back."""

import hashlib
import re
from collections.abc import Iterator, Mapping

from ranktrace._tracer.format.secrets import credentials
from ranktrace._tracer.format.secrets.config_values import ConfigValue, values_by_key, values_in
from ranktrace._tracer.format.secrets.credentials import PLACEHOLDER_PREFIX, SecretSpan
from ranktrace._tracer.format.secrets.redaction import Secrets, matches_redacted, reveal

LARGEST_CONFIG = 64 << 10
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
    """`secrets` also learns those that it finds, so as to hide them in messages."""
    found = _through_aliases(list(_secrets_by_key(text, file)), text, file)
    for comment in _COMMENT.finditer(text):  # it may be a setting that was commented out
        shift = comment.start(1)
        for start, stop, name in _secrets_by_key(comment[1], file):
            if " " not in comment[1][start:stop]:  # else it is prose, whose words must stay
                found.append(SecretSpan(start + shift, stop + shift, name))
    return secrets.hide_found(text, found)


def config_hash(text: str, file: str) -> str:
    """Without the secrets, since a hash of the whole text would let anyone test guesses."""
    return hashlib.sha256(without_secrets(text, file, Secrets()).encode()).hexdigest()


def with_secrets(
    text: str, file: str, today: str, known: Mapping[str, str]
) -> tuple[str, list[str]]:
    """Take each secret from `known`, by placeholder, or else from the same key of `today`'s text.

    Also returns the values that still have a placeholder.
    """
    text = reveal(text, known)
    now, values = values_by_key(today, file), values_in(text, file)
    pieces, lacking, done = [], [], 0
    for value in values:
        if PLACEHOLDER_PREFIX not in value.text:
            continue
        siblings = [each for each in values if each.keys == value.keys]
        candidates = now.get(".".join(value.keys), [])
        if len(candidates) == len(siblings):
            today_text = candidates[siblings.index(value)]
            if matches_redacted([_unquoted(value).text], [today_text.strip("\"'")]):
                pieces += [text[done : value.start], today_text]
                done = value.stop
                continue
        lacking.append(value.text)
    return "".join([*pieces, text[done:]]), lacking


def _through_aliases(found: list[SecretSpan], text: str, file: str) -> list[SecretSpan]:
    """For `password: *shared`, the secret is the value that follows `&shared`."""
    secrets = []
    for each in found:
        alias, anchor = text[each.start : each.stop], None
        if alias.startswith("*"):
            anchor = re.search(rf"&{re.escape(alias[1:])}\s", text[: each.start])
        if anchor is None:
            secrets.append(each)
            continue
        values = map(_unquoted, values_in(text, file))
        if value := next((value for value in values if value.start >= anchor.end()), None):
            secrets.append(SecretSpan(value.start, value.stop, each.name))
    return secrets


def _secrets_by_key(text: str, file: str) -> Iterator[SecretSpan]:
    previous = None
    for value in map(_unquoted, values_in(text, file)):
        keys = value.keys
        if keys[-1:] == ("value",) and previous and previous.keys[-1:] in (("name",), ("key",)):
            keys = (previous.text,)  # a list of variables, as in Kubernetes
        elif previous and previous.keys == keys and previous.text.startswith("--"):
            keys = (previous.text,)  # a list of arguments
        start, stop = value.start, value.stop
        if default := _WITH_DEFAULT.fullmatch(text, start, stop):
            start, stop = default.span(1)
        if name := _name_of_secret(keys, text[start:stop]):
            yield SecretSpan(start, stop, name)
        previous = value


def _name_of_secret(keys: tuple[str, ...], text: str) -> str | None:
    if keys and _PASSWORD_KEY.fullmatch(keys[-1]) and not _NO_PASSWORD.fullmatch(text):
        return keys[-1]
    if keys and _SHORT_PASSWORD_KEY.fullmatch(keys[-1]) and credentials.is_secret("password", text):
        return keys[-1]
    if keys and credentials.is_key_of_service(keys[-1], text):
        return keys[-1]
    if (
        keys
        and PLACEHOLDER_PREFIX not in text
        and _WEBHOOK.fullmatch(f"{'.'.join(keys[-2:])}={text}")
    ):
        return keys[-1]
    for name in (*keys[-1:], "_".join(keys[-2:])):  # the second for `wandb: {key: ...}`
        if credentials.is_secret(name, text):
            return name
    if _NUMBER.fullmatch(text):  # as in `max_tokens: 100000000`
        return None
    for key in keys:  # lists and sections, such as `api_keys` and `secrets`
        if credentials.is_group_of_secrets(key, text):
            return keys[-1]
    return None


def _unquoted(value: ConfigValue) -> ConfigValue:
    for quote in ('"""', "'''", '"', "'"):
        size = len(quote)
        if len(value.text) >= 2 * size and value.text[:size] == quote == value.text[-size:]:
            return ConfigValue(
                value.keys, value.start + size, value.stop - size, value.text[size:-size]
            )
    return value
