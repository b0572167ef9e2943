"""Whether two runs were asked for the same amount of training, as far as their traces tell."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import PurePosixPath

from ranktrace._analyzer.trace.run import Run
from ranktrace._tracer.format.vocabulary import Note

_NUMBER = re.compile(r"(?<![\w.])\d[\d_.]*(?:e-?\d+)?")
_SEED = re.compile(r"seed", re.IGNORECASE)
_OUTPUT = re.compile(r"out|log|save|name|port|rank", re.IGNORECASE)
_AMOUNT = re.compile(
    r"epoch|step|iter|long|short|quick|fast|debug|smoke|dry|test|small|tiny|large|full|more|data",
    re.IGNORECASE,
)
# Settings that no trace holds, and the clock.
_OUTSIDE = re.compile(
    r"(environ|getenv)\W+(get\W+)?[\"'](?!(LOCAL_)?(RANK|WORLD_SIZE)|MASTER_)\w+[\"'](?!\]\s*=[^=])"
    r"|\b(yaml|json|toml|tomllib)\.\w*load|hydra|OmegaConf|\bgin\.|max_time|time_limit|deadline"
)
_MAKING = re.compile(r"\b(rand\w*|arange|linspace|normal)\(")
_READING = re.compile(
    r"\b(open|load(?!_state|er)\w*|read\w*|\w*glob|listdir|memmap|fromfile|File)\("
)
_STOPPING = re.compile(r"^\s*(break|while)\b|patience|early_?stop|should_stop", re.I | re.M)


def asks_for_the_same(run: Run, good: Run) -> bool:
    """The same numbers in their source and values on their command lines, but for seeds."""
    ours, theirs = _sources(run), _sources(good)
    return (
        _arguments(run) == _arguments(good)
        and bool(ours.keys() & theirs.keys())
        and all(_numbers(ours[name]) == _numbers(theirs[name]) for name in ours.keys() & theirs)
    )


def may_be_told_elsewhere(run: Run) -> bool:
    """Whether the program reads settings from a file or from its environment."""
    is_named = any(re.search(r"\.(ya?ml|json|toml|gin|cfg)$", word) for word in _arguments(run))
    return is_named or any(_OUTSIDE.search(text) for text in _sources(run).values())


def is_another_program(run: Run, good: Run) -> bool:
    """Whether most lines of the shorter source are not in the other."""
    ours, theirs = (
        {line.strip() for text in _sources(each).values() for line in text.splitlines()} - {""}
        for each in (run, good)
    )
    return 2 * len(ours & theirs) < min(len(ours), len(theirs))


def makes_its_own_data(run: Run, dataset: str) -> bool:
    """Whether a dataset of this class comes from the recorded source alone, and from no file."""
    text = "\n".join(_sources(run).values())
    is_known = dataset in ("TensorDataset", "Subset") or f"class {dataset}" in text
    return is_known and bool(_MAKING.search(text)) and not _READING.search(text)


def may_stop_early(run: Run) -> bool:
    """Whether the program has a way to leave its loop on a condition."""
    return any(_STOPPING.search(text) for text in _sources(run).values())


def _sources(run: Run) -> dict[str, str]:
    files = next(iter(run.ranks.values())).file.named_notes(Note.SOURCE)
    texts = {PurePosixPath(file).name: "\n".join(run.source_lines(file)) for file in files}
    return {name: text for name, text in texts.items() if text}


def _numbers(source: str) -> Counter[str]:
    lines = (line.partition("#")[0] for line in source.splitlines())
    return Counter(
        each for line in lines if not _SEED.search(line) for each in _NUMBER.findall(line)
    )


def _arguments(run: Run) -> list[str]:
    return sorted(_settings(next(iter(run.ranks.values())).process.get("argv", [])[1:]))


def _settings(words: list[str]) -> Iterator[str]:
    """Values with their options, and the switches whose names speak of an amount."""
    option = ""
    for word in words:
        if word.startswith("-") and "=" not in word:
            option = word
            if _AMOUNT.search(word):
                yield word
            continue
        name, option = word.partition("=")[0] if "=" in word else option, ""
        if _AMOUNT.search(name) or not (_SEED.search(name) or _OUTPUT.search(name)):
            yield f"{name} {word.removeprefix(f'{name}=')}"
