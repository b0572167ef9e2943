"""Tells a job's configuration from the other YAML, JSON and TOML files that it reads.

Credentials, datasets, tokenizers and the files of installed packages must stay out of a trace.
`config_files` asks first by the path, and then by the content.
"""

import os
import re
import sys
from collections import Counter

from ranktrace._tracer.format.secrets.config_values import values_in

# A file with more values than this is data. The limit is lower for JSON, the usual format of data.
_MAX_VALUES = 2000
_MAX_JSON_VALUES = 512
# A JSON list is data if it has more items than this, or more objects with the same fields.
_MAX_JSON_LIST_ITEMS = 64
_MAX_JSON_RECORDS = 8

_CREDENTIALS_NAME = re.compile(
    r"(?:^|[^a-z])(?:secrets?|credentials?|creds|passwords?|auth|service.?account|api.?keys?)"
    r"(?:[^a-z]|$)|(?:^|[^a-z])(?:token|keys?)$|^kaggle$"
)
_CREDENTIALS_TEXT = re.compile(r'PRIVATE KEY-----|"(?:service_account|authorized_user|auths)"')
# Tokenizers, indexes and the state of a checkpoint.
_DATA_NAME = re.compile(
    r"(?:tokenizer.*|.*vocab.*|.*_tokens(?:_map)?|chat_template|.*\.index|dataset_infos?"
    r"|(?:.*_)?state)\.json"
)
_PACKAGE_METADATA = ("pyproject.toml", "package.json", "direct_url.json", "Cargo.toml")
_SYSTEM_FOLDERS = ("/etc/", "/proc/", "/sys/", "/dev/", "/run/", "/var/run/", "/usr/lib/")
# Installed packages, tools' own folders such as .docker, caches and checkpoints.
_EXCLUDED_FOLDER = re.compile(
    r"(?:site|dist)-packages|.*\.(?:dist|egg)-info|conda-meta|\..*|(?:.*[-_])?cache"
    r"|(?:models|datasets)--.*|torchinductor_.*|checkpoint-[0-9]+|secrets?|credentials"
)
_JSON_LINES = re.compile(r"\}\s*\{\s*\"")  # one object right after another


def is_named_in_command(path: str) -> bool:
    """Return whether an argument of this process names the file, as `--config=a.yaml` does."""
    name = os.path.basename(path)
    for word in sys.orig_argv[1:]:
        argument = word.rpartition("=")[2]
        if argument.endswith(name) and path.endswith(os.path.normpath(argument).lstrip("./")):
            return True
    return False


def may_be_config(path: str, working_folder: str) -> bool:
    """Return whether a file may hold the job's settings, judging by its absolute path alone."""
    folder, name = os.path.split(path)
    stem = os.path.splitext(name)[0]
    if _CREDENTIALS_NAME.search(stem.lower()) or _DATA_NAME.fullmatch(name):
        return False
    if is_named_in_command(path):
        return True
    if name in _PACKAGE_METADATA:
        return False
    # Folders that also enclose the working folder say nothing: the whole job may run in a cache.
    shared = os.path.commonpath([folder, working_folder])
    if shared == "/" and path.startswith(_SYSTEM_FOLDERS):
        return False
    own_folders = folder.removeprefix(shared).split("/")
    return not any(map(_EXCLUDED_FOLDER.fullmatch, own_folders))


def holds_settings(text: str, path: str) -> bool:
    """Return whether a file's text is settings, and neither credentials nor data."""
    if _CREDENTIALS_TEXT.search(text):
        return False
    if path.lower().endswith(".json"):
        return not _is_json_data(text, path)
    return len(values_in(text, path)) <= _MAX_VALUES


def _is_json_data(text: str, path: str) -> bool:
    """Return whether JSON text is a list, JSON lines, a table or a vocabulary."""
    is_object = text.lstrip("\ufeff \t\r\n").startswith("{")
    if not is_object or _JSON_LINES.search(text):
        return True
    values = values_in(text, path)
    if len(values) > _MAX_JSON_VALUES:
        return True
    # The items of a list have the same keys.
    for keys, count in Counter(value.keys for value in values).items():
        name = keys[-1] if keys else ""
        is_field_of_records = _MAX_JSON_RECORDS < count <= text.count(f'"{name}"')
        if count > _MAX_JSON_LIST_ITEMS or is_field_of_records:
            return True
    return False
