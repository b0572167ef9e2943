"""Recognises tokens and passwords in a text: by their shape, or by the name that they are given."""

import functools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

# What stands in for a secret. Shells, URLs, JSON and YAML all take it as a plain word.
PLACEHOLDER_PREFIX = "REDACTED_"

_SHAPES = re.compile(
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
# Places where nothing but a secret stands.
_PLACES = {
    "PASSWORD": re.compile(
        r"""://[^\s/:"']{0,200}:(?![0-9]+[/?#,])([^\s"'@]{1,500}(?:@[^\s"'@/]{1,200}){0,3})@"""
        r"(?!sha256:)"  # an image's tag and digest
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

_NAME = r"[A-Za-z_][\w.-]{0,99}"
_OPTION = re.compile(rf"--?({_NAME})")
_SETTING = re.compile(rf"(-{{0,2}})[+~]{{0,2}}({_NAME})=(.+)", re.DOTALL)
_SHELL_OPTION = re.compile(r"-[a-z]*c")
_NAMING = re.compile(
    rf"""(?<![\w.-])(?:--?(?P<option>{_NAME})(?:["'], (?=["'])|(?:\s|\\\n)+)"""
    rf"""|-{{0,2}}(?P<name>{_NAME})(?:\\?["']?\]? ?[=:] ?(?=\\?["'])|=(?!=)|(?P<loosely>: ?)))"""
)
_VALUE = re.compile(
    r"""\\"(.{0,9999}?)\\"|"((?:[^"\\]|\\.){0,9999})"|'([^']{0,9999})'"""
    r"""|((?:(?!,[\w.-]{1,99}[=:]|[,)}\]]{1,9}(?:[\s"']|$))(?:\\[ &;|]|[^\s"'&;|\\])){1,9999})"""
)
_PARTS_OF_A_NAME = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")

_PASSWORDS = r"\w*(?:password|passwd|passphrase|secret|apikey|apitoken|authtoken)|credentials?"
_ISSUERS = (
    "api|access|auth|secret|private|bearer|session|refresh|license|account|encryption|signing"
    "|hf|hub|huggingface|gh|git|github|gitlab|wandb|comet|neptune|mlflow|tracking|openai|slack"
)
_OF_A_VOCABULARY = re.compile(
    r"\b(?:pad|padding|eos|bos|eot|eod|unk|sep|cls|mask|special|start|end|stop|image|placeholder"
    r"|initializer|instance|class|trigger|per|next|first|last) token\b|\btoken (?:ids?|type)\b"
)
_ABOUT_A_SECRET = re.compile(
    r"\b(?:file|path|dir|name|namespace|env|var|type|url|length|sock|region|backend|store|project)$"
)
# Names as lower-case words. The less sure the name, the more it takes of the value.
_SURE = re.compile(
    rf"(?:^| )(?:{_PASSWORDS}|(?:{_ISSUERS}) (?:token|key|pat)"
    r"|(?:db|pg|mysql|redis|smtp|ftp|proxy|user|admin) (?:pass|pwd|pw))$|^token$"
)
_LIKELY = re.compile(rf"\b(?:{_PASSWORDS})\b|\b(?:token|auth|authorization|cookie)$|^pass$")
_POSSIBLE = re.compile(r"\b(?:token|key|auth|pat|pass|pwd|sig|signature)\b")

_NO_SECRET = re.compile(
    r"(?i:true|false|none|null|yes|no|on|off|auto|bearer|basic)|[0-9]{1,3}|--\w.*|-\w"
    r"|\$[A-Z_][A-Z0-9_]*|\$[{(].*|<[^<>]*>|\[\w*\]|[{\[]\s*(?:[\"'{].*|\w+:.*)?"
    r"|(?![A-Za-z0-9/]{40}$)(?:~|\.{0,2})/[\w./-]*|[\w./-]+\.(?:py|sh|json|ya?ml|txt|pem|env)",
    re.DOTALL,
)
_ORDINARY = re.compile(r".{0,5}|[A-Za-z_-]{6,9}|[0-9.e-]{6,9}|[a-z]{1,11}", re.DOTALL)
_RANDOM = re.compile(r"(?=[A-Za-z]{0,99}[0-9])(?=[0-9]{0,99}[A-Za-z])[A-Za-z0-9]{12}|-[0-9a-f]{12}")


class SecretSpan(NamedTuple):
    start: int
    stop: int
    name: str


def is_distinctive(value: str) -> bool:
    """Whether other text is unlikely to hold it by chance, as it might `admin` or `123456`."""
    return not _ORDINARY.fullmatch(value)


def is_secret(name: str, value: str, *, loosely: bool = False) -> bool:
    """`loosely`: the two stand together as they might in a sentence, as in `bad token: abc`."""
    sureness = _sureness(name)
    if not sureness or not value or PLACEHOLDER_PREFIX in value or _NO_SECRET.fullmatch(value):
        return False
    if sureness == 1:
        return bool(_RANDOM.search(value)) and not re.search(r"[\s:]", value)
    if loosely:
        return is_distinctive(value) and any(map(str.isdigit, value))
    return sureness == 3 or is_distinctive(value)


def is_key_of_service(name: str, value: str) -> bool:
    """For a key under nothing but its issuer's name, as in `wandb: 3f9a...`."""
    is_issuer = re.fullmatch(_ISSUERS, name.lower()) is not None
    return is_issuer and len(value) >= 20 and value.isalnum() and bool(_RANDOM.search(value))


def is_group_of_secrets(name: str, value: str) -> bool:
    """For a value somewhere in a list or section of that name, such as `api_keys` or `auth`."""
    singular = name.lower().removesuffix("s")
    if singular.endswith("token") and not _RANDOM.search(value):  # as often those of a vocabulary
        return False
    return is_secret(singular, value)


@functools.lru_cache(256)
def by_shape(text: str) -> tuple[SecretSpan, ...]:
    """Safe for source code too, where `token = ...` is mostly no secret."""
    found = [
        SecretSpan(*match.span(match.lastindex or 0), name)
        for name, place in _PLACES.items()
        for match in place.finditer(text)
        if PLACEHOLDER_PREFIX not in (value := match[match.lastindex or 0])
        and not _is_template(value)
    ]
    return (*found, *(SecretSpan(*match.span(), "TOKEN") for match in _SHAPES.finditer(text)))


def in_text(text: str) -> list[SecretSpan]:
    """Of a message, a line for a shell, a URL or JSON."""
    return [*_by_name(text), *by_shape(text)]


def in_command(words: Sequence[str]) -> list[tuple[SecretSpan, ...]]:
    """For each word."""
    return list(map(in_word, words, ["", *words]))


@functools.lru_cache(1024)
def in_word(word: str, previous: str = "") -> tuple[SecretSpan, ...]:
    """An argument, or a variable as `NAME=value`. A value ends with the word, spaces or not."""
    found = in_text(word)
    if (option := _OPTION.fullmatch(previous)) and is_secret(option[1], word):
        found.insert(0, SecretSpan(0, len(word), option[1]))
    elif previous in ("login", "--relogin") and _RANDOM.search(word) and word.isalnum():
        found.insert(0, SecretSpan(0, len(word), "TOKEN"))
    setting = None if _SHELL_OPTION.fullmatch(previous) else _SETTING.fullmatch(word)
    if setting and is_secret(setting[2], setting[3]):
        found.insert(0, SecretSpan(*setting.span(3), setting[2]))
    return tuple(found)


def _by_name(text: str) -> Iterator[SecretSpan]:
    done = 0
    for naming in _NAMING.finditer(text):
        name = naming["option"] or naming["name"]
        if naming.end() < done or (naming["loosely"] and PLACEHOLDER_PREFIX in name):
            continue
        if _sureness(name) and (value := _VALUE.match(text, naming.end())):
            part = value.lastindex or 0
            if is_secret(name, value[part], loosely=bool(naming["loosely"])):
                done = value.end(part)
                yield SecretSpan(*value.span(part), name)


@functools.lru_cache(1024)
def _sureness(name: str) -> int:
    """From 0, for the name of something else, to 3."""
    words = " ".join(_PARTS_OF_A_NAME.findall(name)).lower()
    if _OF_A_VOCABULARY.search(words) or _ABOUT_A_SECRET.search(words):
        return 0
    return (
        3 if _SURE.search(words) else 2 if _LIKELY.search(words) else bool(_POSSIBLE.search(words))
    )


def _is_template(value: str) -> bool:
    return bool(re.fullmatch(r"\$?\{.*\}|\$[A-Z_]+|%s|<\w+>", value))
