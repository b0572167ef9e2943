"""Tells a job's configuration from the other YAML, JSON and TOML files that it reads."""

import os
import re
import sys
from collections import Counter

from ranktrace._tracer.format.secrets.config_values import values_in

_MOST_VALUES = 2000
_MOST_JSON_VALUES, _MOST_JSON_ITEMS = 512, 64
_MOST_JSON_RECORDS = 8

_CREDENTIALS = re.compile(
    r"(?:^|[^a-z])(?:secrets?|credentials?|creds|passwords?|auth|service.?account|api.?keys?)"
    r"(?:[^a-z]|$)|(?:^|[^a-z])(?:token|keys?)$|^kaggle$"
)
_CREDENTIALS_TEXT = re.compile(r'PRIVATE KEY-----|"(?:service_account|authorized_user|auths)"')
# Tokenizers, indexes and the state of a checkpoint.
_NOT_SETTINGS = re.compile(
    r"(?:tokenizer.*|.*vocab.*|.*_tokens(?:_map)?|chat_template|.*\.index|dataset_infos?"
    r"|(?:.*_)?state)\.json"
)
_PACKAGE_METADATA = ("pyproject.toml", "package.json", "direct_url.json", "Cargo.toml")
_SYSTEM_FOLDERS = ("/etc/", "/proc/", "/sys/", "/dev/", "/run/", "/var/run/", "/usr/lib/")
# Installed packages, tools' own folders such as .docker, caches and checkpoints.
_OTHERS_FOLDER = re.compile(
    r"(?:site|dist)-packages|.*\.(?:dist|egg)-info|conda-meta|\..*|(?:.*[-_])?cache"
    r"|(?:models|datasets)--.*|torchinductor_.*|checkpoint-[0-9]+|secrets?|credentials"
)


def is_named_in_command(path: str) -> bool:
    name = os.path.basename(path)
    for word in sys.orig_argv[1:]:
        argument = word.rpartition("=")[2]
        if argument.endswith(name) and path.endswith(os.path.normpath(argument).lstrip("./")):
            return True
    return False


def may_be_config(path: str, working_folder: str) -> bool:
    """By an absolute path alone. Folders that also enclose the working folder say nothing."""
    folder, name = os.path.split(path)
    if _CREDENTIALS.search(os.path.splitext(name)[0].lower()) or _NOT_SETTINGS.fullmatch(name):
        return False
    if is_named_in_command(path):
        return True
    if name in _PACKAGE_METADATA:
        return False
    shared = os.path.commonpath([folder, working_folder])
    if shared == "/" and path.startswith(_SYSTEM_FOLDERS):
        return False
    return not any(map(_OTHERS_FOLDER.fullmatch, folder.removeprefix(shared).split("/")))


def holds_settings(text: str, path: str) -> bool:
    """False for credentials and for data: a list, JSON lines, a table or a vocabulary."""
    if _CREDENTIALS_TEXT.search(text):
        return False
    if not path.lower().endswith(".json"):
        return len(values_in(text, path)) <= _MOST_VALUES
    if not text.lstrip("\ufeff \t\r\n").startswith("{") or re.search(r"\}\s*\{\s*\"", text):
        return False
    values = values_in(text, path)
    if len(values) > _MOST_JSON_VALUES:
        return False
    for keys, count in Counter(value.keys for value in values).items():
        name = "".join(keys[-1:])
        is_field_of_records = _MOST_JSON_RECORDS < count <= text.count(f'"{name}"')
        if count > _MOST_JSON_ITEMS or is_field_of_records:
            return False
    return True
