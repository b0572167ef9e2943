"""What a trace says about the files that its run read and wrote, and what their names suggest."""

import os
import re
from pathlib import Path

from ranktrace._analyzer.trace.run import Run
from ranktrace._tracer.format.vocabulary import Kind, Note

_HANDWRITTEN = re.compile(
    r".*\.(pyi?|ipynb|sh|sbatch|c|cc|cpp|cu|h|so|md|txt|ya?ml|json|jsonnet|toml|ini|cfg|conf|gin)"
    r"|\.env.*|Makefile"
)
_CHECKPOINT = re.compile(
    r"checkpoint|ckpt|snapshot|resume|progress|(^|[^a-z])(last|latest|state)([^a-z]|$)"
    r"|(step|epoch|iter)[a-z]*[-_=.]?[0-9]",
    re.IGNORECASE,
)
_CONFIGS = (".yaml", ".yml", ".json", ".toml")
_WEIGHTS = (".pt", ".pth", ".ckpt", ".safetensors", ".distcp")
_NUMBER = re.compile(r"[0-9]+(\.[0-9]+)?")
_DRAFT = re.compile(r"[-_.](tmp|temp|part|partial|new|incomplete)\b|^\.?(tmp|temp)[-_.]")


class Footprints:
    """All paths are absolute, and their folders free of links."""

    def __init__(self, run: Run) -> None:
        self.saved: set[str] = set()
        self.inputs: set[str] = set()  # loaded before the same rank saved them
        self.first_inputs: set[str] = set()  # those of them that were loaded before training
        self.resumed_from: set[str] = set()  # those of these that are checkpoints
        self.sources: set[str] = set()
        self.working_folders = {os.path.realpath(launch.cwd) for launch in run.launches}
        self.named = {path for each in run.launches for path in _named(each.cwd, each.command)}
        prepared: set[str] = set()
        for rank in run.ranks.values():
            cwd = rank.process.get("cwd", "/")
            self.working_folders.add(os.path.realpath(cwd))
            self.named |= _named(cwd, rank.process.get("argv", []))
            for file in rank.file.named_notes(Note.SOURCE):
                if not file.lower().endswith(_CONFIGS):  # those may lie among the outputs
                    self.sources.add(resolved(file))
            own, own_inputs = set[str](), set[str]()
            calls = [*rank.of_kind(Kind.SAVE_FILE), *rank.of_kind(Kind.LOAD_FILE)]
            for call in sorted(calls, key=lambda call: call.seq):
                path = resolved(call.details["path"])
                if call.kind == Kind.SAVE_FILE:
                    if call.step == 0 and own_inputs.isdisjoint({path, _final_name(path)}):
                        prepared |= {path, _final_name(path)}
                    own |= {path, _final_name(path)}
                elif path not in own:
                    own_inputs.add(path)
                    if call.step == 0:
                        self.first_inputs.add(path)
                        if call.details.get("optimizer_state") or _is_kept_state(path):
                            self.resumed_from.add(path)
            self.saved |= own
            self.inputs |= own_inputs
        self.first_inputs -= prepared  # by one rank, for the others


def resolved(path: str) -> str:
    folder, name = os.path.split(os.path.abspath(path))
    return os.path.join(os.path.realpath(folder), name)


def is_handwritten(name: str) -> bool:
    """A source or settings file. Editors and git make those anew when they change them."""
    is_marker = name.endswith((".json", ".txt")) and is_checkpoint(name) and "conf" not in name
    return bool(_HANDWRITTEN.fullmatch(name)) and not is_marker


def is_checkpoint(name: str) -> bool:
    return name.endswith(_WEIGHTS) or bool(_CHECKPOINT.search(name))


def series_of(path: str) -> tuple[str, str] | None:
    """What step_100.pt and step_300.pt have in common."""
    folder, name = os.path.split(path)
    pattern, count = _NUMBER.subn("#", name)
    return (folder, pattern) if count else None


def _is_kept_state(path: str) -> bool:
    return any(_CHECKPOINT.search(name) for name in Path(path).parts[-2:])


def _final_name(path: str) -> str:
    """Careful scripts save to last.pt.tmp, and rename that."""
    *parents, folder, name = path.split("/")
    return "/".join([*parents, folder.removesuffix(".tmp"), _DRAFT.sub("", name) or name])


def _named(cwd: str, command: list[str]) -> set[str]:
    words = [part for word in command[1:] for part in {word, *word.split()}]
    values = [value for word in words if (value := word.rpartition("=")[2]) and "\0" not in value]
    paths = (os.path.join(cwd, value) for value in values)
    return {os.path.realpath(path) for path in paths if os.path.exists(path)}
