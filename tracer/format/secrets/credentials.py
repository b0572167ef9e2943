"""Finds tokens and passwords in a text: by their shape, or by the name that they are given.

This file only finds them, and redaction.py replaces them. The patterns must stay quick on a long
text, which is why many of their repetitions are bounded.
"""

import functools
import re
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

# Begins what stands in for a secret. Shells, URLs, JSON and YAML all take it as a plain word.
PLACEHOLDER_PREFIX = "REDACTED_"

# Tokens that their issuers give a recognisable shape.
_TOKEN_SHAPES = re.compile(
    r"(?<![A-Za-z0-9])(?:"
    r"(?:hf|api_org|gh[pousr]|gsk|r8|npm)_[A-Za-z0-9]{32,}|(?:AKIA|ASIA)[A-Z0-9]{16}\b"
    r"|(?:github_pat_|glpat-|wandb_v1_|xox[abeprs]-|pypi-Ag|AIza|ya29\.)[\w-]{20,}"
    r"|(?:sk|xai|nvapi)-(?=[\w-]{0,99}[A-Za-z0-9]{16})[\w-]{20,}|dapi[0-9a-f]{32}"
    r"|[0-9]{8,10}:AA[\w-]{33}"  # of a Telegram bot
    r"|(?<![_-])eyJ[\w-]{8,999}\.eyJ[\w-]{8,}\.[\w-]*"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[^-]*(?:-----END [A-Z ]{0,20}PRIVATE KEY-----)?"
    r")",
    re.ASCII,
)
# Places where nothing but a secret stands, such as `user:PASSWORD@host`, by the name that its
# placeholder gets. The last group that matches is the secret.
_SECRET_PLACES = {
    "PASSWORD": re.compile(
        r"""://[^\s/:"']{0,200}:(?![0-9]+[/?#,])([^\s"'@]{1,500}(?:@[^\s"'@/]{1,200}){0,3})@"""
        r"(?!sha256:)"  # an image's tag and digest
        r"""|(?<![\w/:.-])[\w.-]{1,99}:([^\s"'@/:]{1,200})@[\w.-]{1,200}:[0-9]{2,5}\b"""
        r"""|\bcurl\s[^\n;&|]{0,500}?(?:-u|--user)[ =]?["']?[^\s:]{1,200}:([^\s"']+)"""
    ),
    "TOKEN": re.compile(
        r"https?://([\w-]{20,500})(?::x-oauth-basic|:)?@"
        r"""|(?:[Bb]earer|[Aa]uthorization\W{1,5}(?:Basic|[Tt]oken)) """
        r"(?=\S{0,99}[0-9=])([\w.~+/=-]{8,})"
        r"|login (?:--\w+ )?([\w-]{32,})"
        r"|(?:hooks\.slack\.com/services|discord\.com/api/webhooks)/([\w/-]{20,})"
    ),
}

# How names and values stand together in commands, messages and JSON.
_NAME = r"[A-Za-z_][\w.-]{0,99}"
_OPTION = re.compile(rf"--?({_NAME})")
_SETTING = re.compile(rf"-{{0,2}}[+~]{{0,2}}(?P<name>{_NAME})=(?P<value>.+)", re.DOTALL)
_SHELL_OPTION = re.compile(r"-[a-z]*c")  # as in `bash -c`, whose next word is a whole command
# All before a value: `--name `, `name=`, `"name": `, or loosely, as in a sentence, `name: `.
_NAME_BEFORE_VALUE = re.compile(
    rf"""(?<![\w.-])(?:--?(?P<option>{_NAME})(?:["'], (?=["'])|(?:\s|\\\n)+)"""
    rf"""|-{{0,2}}(?P<name>{_NAME})(?:\\?["']?\]? ?[=:] ?(?=\\?["'])|=(?!=)|(?P<loosely>: ?)))"""
)
# In escaped, double or single quotes, or else a bare word.
_VALUE = re.compile(
    r"""\\"(.{0,9999}?)\\"|"((?:[^"\\]|\\.){0,9999})"|'([^']{0,9999})'"""
    r"""|((?:(?!,[\w.-]{1,99}[=:]|[,)}\]]{1,9}(?:[\s"']|$))(?:\\[ &;|]|[^\s"'&;|\\])){1,9999})"""
)
_WORDS_OF_A_NAME = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")

# Patterns for names, which are first split into lower-case words: `HF_TOKEN` is `hf token`.
_PASSWORDS = r"\w*(?:password|passwd|passphrase|secret|apikey|apitoken|authtoken)|credentials?"
_ISSUERS = (
    "api|access|auth|secret|private|bearer|session|refresh|license|account|encryption|signing"
    "|hf|hub|huggingface|gh|git|github|gitlab|wandb|comet|neptune|mlflow|tracking|openai|slack"
)
_TOKENIZER_NAME = re.compile(
    r"\b(?:pad|padding|eos|bos|eot|eod|unk|sep|cls|mask|special|start|end|stop|image|placeholder"
    r"|initializer|instance|class|trigger|per|next|first|last) token\b|\btoken (?:ids?|type)\b"
)
_NAME_ABOUT_A_SECRET = re.compile(
    r"\b(?:file|path|dir|name|namespace|env|var|type|url|length|sock|region|backend|store|project)$"
)
_SURE_NAME = re.compile(
    rf"(?:^| )(?:{_PASSWORDS}|(?:{_ISSUERS}) (?:token|key|pat)"
    r"|(?:db|pg|mysql|redis|etcd|smtp|ftp|proxy|user|admin) (?:pass|pwd|pw))$|^token$"
)
_LIKELY_NAME = re.compile(rf"\b(?:{_PASSWORDS})\b|\b(?:token|auth|authorization|cookie)$|^pass$")
_POSSIBLE_NAME = re.compile(r"\b(?:token|key|auth|pat|pass|pwd|sig|signature)\b")

# Values that are no secret under any name: switches, small numbers, options, variables, templates,
# structures and paths.
_NO_SECRET = re.compile(
    r"(?i:true|false|none|null|yes|no|on|off|auto|bearer|basic)|[0-9]{1,3}|--\w.*|-\w"
    r"|\$[A-Z_][A-Z0-9_]*|\$[{(].*|<[^<>]*>|\[\w*\]|[{\[]\s*(?:[\"'{].*|\w+:.*)?"
    r"|(?![A-Za-z0-9/]{40}$)(?:~|\.{0,2})/[\w./-]*|[\w./-]+\.(?:py|sh|json|ya?ml|txt|pem|env)",
    re.DOTALL,
)
# Values that other text may hold by chance.
_ORDINARY = re.compile(r".{0,5}|[A-Za-z_-]{6,9}|[0-9.e-]{6,9}|[a-z]{1,11}", re.DOTALL)
# Twelve letters and digits in a row with some of each, or the end of a UUID.
_RANDOM = re.compile(r"(?=[A-Za-z]{0,99}[0-9])(?=[0-9]{0,99}[A-Za-z])[A-Za-z0-9]{12}|-[0-9a-f]{12}")
_TEMPLATE = re.compile(r"\$?\{.*\}|\$[A-Z_]+|%s|<\w+>")
# Under nothing but its issuer's name, a shorter value is more likely a project or an account.
_SHORTEST_SERVICE_KEY = 20


class SecretSpan(NamedTuple):
    """Where a secret stands in a text."""

    start: int
    stop: int
    name: str  # for its placeholder, such as `HF_TOKEN`

    def shifted(self, offset: int) -> "SecretSpan":
        return SecretSpan(self.start + offset, self.stop + offset, self.name)


class _NameStrength(IntEnum):
    """How strongly a name suggests a secret. The weaker, the more the value must look like one."""

    NONE = 0
    POSSIBLE = 1  # such as `key`
    LIKELY = 2  # such as `cookie`
    SURE = 3  # such as `api_key`


def is_distinctive(value: str) -> bool:
    """Return whether other text is unlikely to hold a value by chance, as it might `admin`."""
    return not _ORDINARY.fullmatch(value)


def is_secret(name: str, value: str, *, loosely: bool = False) -> bool:
    """Return whether a value with this name is a secret.

    `loosely` means that the two stand together as they might in a sentence: `bad token: abc`.
    """
    strength = _strength_of(name)
    if strength is _NameStrength.NONE:
        return False
    if not value or PLACEHOLDER_PREFIX in value or _NO_SECRET.fullmatch(value):
        return False
    if strength is _NameStrength.POSSIBLE:
        return bool(_RANDOM.search(value)) and not re.search(r"[\s:]", value)
    if loosely:
        return is_distinctive(value) and any(map(str.isdigit, value))
    return strength is _NameStrength.SURE or is_distinctive(value)


def is_key_of_service(name: str, value: str) -> bool:
    """Return whether a value is a key under just its issuer's name, as in `wandb: 3f9a...`."""
    if not re.fullmatch(_ISSUERS, name.lower()):
        return False
    return len(value) >= _SHORTEST_SERVICE_KEY and value.isalnum() and bool(_RANDOM.search(value))


def is_group_of_secrets(name: str, value: str) -> bool:
    """Return whether a value is a secret for being in a list or section, such as `api_keys`."""
    singular = name.lower().removesuffix("s")
    if singular.endswith("token") and not _RANDOM.search(value):  # as often those of a vocabulary
        return False
    return is_secret(singular, value)


@functools.lru_cache(256)
def by_shape(text: str) -> tuple[SecretSpan, ...]:
    """Find the secrets that need no name. This suits code, where `token = ...` is mostly none."""
    found = []
    for name, place in _SECRET_PLACES.items():
        for match in place.finditer(text):
            group = match.lastindex or 0
            if PLACEHOLDER_PREFIX not in match[group] and not _TEMPLATE.fullmatch(match[group]):
                found.append(SecretSpan(*match.span(group), name))
    for match in _TOKEN_SHAPES.finditer(text):
        found.append(SecretSpan(*match.span(), "TOKEN"))
    return tuple(found)


def in_text(text: str) -> list[SecretSpan]:
    """Find the secrets in a message, a line for a shell, a URL or JSON."""
    return [*_by_name(text), *by_shape(text)]


def in_command(words: Sequence[str]) -> list[tuple[SecretSpan, ...]]:
    """Find the secrets in each word of a command."""
    previous_words = ["", *words]
    return list(map(in_word, words, previous_words))


@functools.lru_cache(1024)
def in_word(word: str, previous: str = "") -> tuple[SecretSpan, ...]:
    """Find the secrets in an argument, or in a variable that is given as `NAME=value`.

    A value ends with the word, whether or not it has spaces.
    """
    found = []
    setting = _SETTING.fullmatch(word)
    is_shell_command = _SHELL_OPTION.fullmatch(previous)
    if setting and not is_shell_command and is_secret(setting["name"], setting["value"]):
        found.append(SecretSpan(*setting.span("value"), setting["name"]))
    option = _OPTION.fullmatch(previous)
    if option and is_secret(option[1], word):
        found.append(SecretSpan(0, len(word), option[1]))
    elif previous in ("login", "--relogin") and _RANDOM.search(word) and word.isalnum():
        found.append(SecretSpan(0, len(word), "TOKEN"))
    return (*found, *in_text(word))


def _by_name(text: str) -> Iterator[SecretSpan]:
    end_of_last_secret = 0
    for naming in _NAME_BEFORE_VALUE.finditer(text):
        name = naming["option"] or naming["name"]
        loosely = bool(naming["loosely"])
        if naming.end() < end_of_last_secret or (loosely and PLACEHOLDER_PREFIX in name):
            continue
        if _strength_of(name) is _NameStrength.NONE:
            continue
        value = _VALUE.match(text, naming.end())
        if value is None:
            continue
        group = value.lastindex or 0
        if is_secret(name, value[group], loosely=loosely):
            end_of_last_secret = value.end(group)
            yield SecretSpan(*value.span(group), name)


@functools.lru_cache(1024)
def _strength_of(name: str) -> _NameStrength:
    words = " ".join(_WORDS_OF_A_NAME.findall(name)).lower()
    if _TOKENIZER_NAME.search(words) or _NAME_ABOUT_A_SECRET.search(words):
        return _NameStrength.NONE
    if _SURE_NAME.search(words):
        return _NameStrength.SURE
    if _LIKELY_NAME.search(words):
        return _NameStrength.LIKELY
    if _POSSIBLE_NAME.search(words):
        return _NameStrength.POSSIBLE
    return _NameStrength.NONE
