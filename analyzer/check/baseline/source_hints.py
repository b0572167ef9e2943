"""Guesses what training the user asked for, from a run's recorded source and command line.

A run that is shorter than the good run is a fault only if nobody asked for that. No trace says so
outright, so the `-changed` rules go by these text searches.
"""

import re
from collections import Counter
from pathlib import PurePosixPath

from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._tracer.format.vocabulary import Note

_NUMBER = re.compile(r"(?<![\w.])\d[\d_.]*(?:e-?\d+)?")
_SEED = re.compile(r"seed", re.IGNORECASE)
# Options that say where output goes or which process this is, and so differ between any two runs.
_BOOKKEEPING_OPTION = re.compile(r"out|log|save|name|port|rank", re.IGNORECASE)
# Options that may decide how much is trained.
_AMOUNT_OPTION = re.compile(
    r"epoch|step|iter|long|short|quick|fast|debug|smoke|dry|test|small|tiny|large|full|more|data",
    re.IGNORECASE,
)
_SETTINGS_FILE = re.compile(r"\.(ya?ml|json|toml|gin|cfg)$")
# Code that reads what no trace holds.
_READS_A_VARIABLE = (
    r"(environ|getenv)\W+(get\W+)?[\"']"
    r"(?!(LOCAL_)?(RANK|WORLD_SIZE)|MASTER_)\w+[\"']"  # any name but the launcher's
    r"(?!\]\s*=[^=])"  # and no assignment to it
)
_READS_A_SETTINGS_FILE = r"\b(yaml|json|toml|tomllib)\.\w*load|hydra|OmegaConf|\bgin\."
_READS_THE_CLOCK = r"max_time|time_limit|deadline"
_READS_EXTERNAL_SETTINGS = re.compile(
    f"{_READS_A_VARIABLE}|{_READS_A_SETTINGS_FILE}|{_READS_THE_CLOCK}"
)
_GENERATES_DATA = re.compile(r"\b(rand\w*|arange|linspace|normal)\(")
_READS_FILES = re.compile(
    r"\b(open|load(?!_state|er)\w*|read\w*|\w*glob|listdir|memmap|fromfile|File)\("
)
_STOPS_EARLY = re.compile(
    r"^\s*(break|while)\b|patience|early_?stop|should_stop", re.IGNORECASE | re.MULTILINE
)


def has_same_arguments_and_constants(run: Run, good: Run) -> bool:
    """Return whether the command lines and the numbers in the source are equal, but for seeds."""
    if _arguments(run) != _arguments(good):
        return False
    sources = _sources(run)
    good_sources = _sources(good)
    shared = sources.keys() & good_sources.keys()
    if not shared:
        return False
    return all(_numbers(sources[name]) == _numbers(good_sources[name]) for name in shared)


def reads_external_settings(run: Run) -> bool:
    """Return whether the program reads settings from a file or from its environment."""
    if any(_SETTINGS_FILE.search(argument) for argument in _arguments(run)):
        return True
    return any(_READS_EXTERNAL_SETTINGS.search(text) for text in _sources(run).values())


def is_another_program(run: Run, good: Run) -> bool:
    """Return whether most lines of the shorter source are not in the other."""
    lines = _distinct_lines(run)
    good_lines = _distinct_lines(good)
    return 2 * len(lines & good_lines) < min(len(lines), len(good_lines))


def generates_its_own_data(run: Run, dataset_class: str) -> bool:
    """Return whether a dataset comes from the recorded source alone, and from no file."""
    text = "\n".join(_sources(run).values())
    if dataset_class not in ("TensorDataset", "Subset") and f"class {dataset_class}" not in text:
        return False
    return bool(_GENERATES_DATA.search(text)) and not _READS_FILES.search(text)


def may_stop_early(run: Run) -> bool:
    """Return whether the program has a way to leave its loop on a condition."""
    return any(_STOPS_EARLY.search(text) for text in _sources(run).values())


def _first_rank(run: Run) -> Rank:
    return run.ranks[min(run.ranks)]


def _sources(run: Run) -> dict[str, str]:
    """Return the text of each recorded file, by its name without the folder."""
    files = _first_rank(run).file.named_notes(Note.SOURCE)
    texts = {PurePosixPath(file).name: "\n".join(run.source_lines(file)) for file in files}
    return {name: text for name, text in texts.items() if text}


def _distinct_lines(run: Run) -> set[str]:
    lines: set[str] = set()
    for text in _sources(run).values():
        lines.update(line.strip() for line in text.splitlines())
    return lines - {""}


def _numbers(source: str) -> Counter[str]:
    """Count the numeric literals outside comments, and outside lines that speak of a seed."""
    numbers: Counter[str] = Counter()
    for line in source.splitlines():
        code = line.partition("#")[0]
        if not _SEED.search(code):
            numbers.update(_NUMBER.findall(code))
    return numbers


def _arguments(run: Run) -> list[str]:
    """Return what on the command line may affect the training, as sorted `option value` texts.

    For `--lr 0.1 --batch=8 --out runs/a` that is `["--batch 8", "--lr 0.1"]`.
    """
    arguments = []
    pending_option = ""
    for word in _first_rank(run).process.get("argv", [])[1:]:
        if word.startswith("-") and "=" not in word:
            pending_option = word
            if _AMOUNT_OPTION.search(word):
                arguments.append(word)  # it may be a switch without a value
            continue
        option = word.partition("=")[0] if "=" in word else pending_option
        pending_option = ""
        if _may_affect_training(option):
            value = word.removeprefix(f"{option}=")
            arguments.append(f"{option} {value}")
    return sorted(arguments)


def _may_affect_training(option: str) -> bool:
    if _AMOUNT_OPTION.search(option):
        return True
    return not _SEED.search(option) and not _BOOKKEEPING_OPTION.search(option)
