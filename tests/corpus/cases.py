"""Reads a script of the corpus and its labels. README.md describes the header."""

import re
import tomllib
from dataclasses import dataclass
from pathlib import Path

CORPUS = Path(__file__).parent
HEADER = re.compile(r"^# /// case\n(.*?)^# ///$", re.S | re.M)
DESCRIPTION = re.compile(r'\A""".*?"""', re.S)


@dataclass(frozen=True)
class Case:
    path: Path
    facts: dict  # the header
    culprits: set[int]  # the numbers of the lines that end in `# culprit`
    program: str  # the script without its description and labels, with the same line numbers

    @classmethod
    def read(cls, path: Path) -> "Case":
        text = path.read_text()
        facts = tomllib.loads(re.sub(r"^# ?", "", HEADER.search(text)[1], flags=re.M))
        lines = enumerate(text.splitlines(), start=1)
        culprits = {number for number, line in lines if line.endswith("# culprit")}
        for pattern in (DESCRIPTION, HEADER):
            text = pattern.sub(lambda match: "\n" * match[0].count("\n"), text, count=1)
        return cls(path, facts, culprits, text.replace("  # culprit", ""))

    @classmethod
    def named(cls, name: str) -> "Case":
        (path,) = CORPUS.glob(f"*/{name}.py")
        return cls.read(path)

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def faulty(self) -> bool:
        return "expect" in self.facts

    def measures(self, replay: bool, verify: bool = False) -> list[str]:
        """Return every measure that applies. One that is never reached counts as missed."""
        # An experiment is dated by the step that it ran on, and `trace report` runs none.
        is_checked = self.faulty and not verify and "experiment" not in self.facts
        replay = replay and "race" not in self.facts
        applies = {
            **dict.fromkeys(["found", "line", "concise"], self.faulty),
            **dict.fromkeys(["in time", "report"], is_checked),
            "rank": "blame" in self.facts,
            "diff": "diverges" in self.facts,
            "silent": True,
            "same bits": not self.faulty,
            "steps": "steps" in self.facts,
            "exact": replay,
            "op": replay and "op" in self.facts,
        }
        return [name for name, wanted in applies.items() if wanted]

    def in_time(self, step: int) -> bool:
        return self.facts.get("since", self.facts["step"]) - 1 <= step <= self.facts["step"] + 1

    def points_at_culprit(self, locations: list[dict]) -> bool:
        ours = [at["line"] for at in locations[:3] if Path(at["file"]).name == "train.py"]
        return not self.culprits.isdisjoint(ours)


def all_cases(folder: Path = CORPUS) -> list[Case]:
    return [Case.read(path) for path in sorted(folder.glob("*/*.py"))]
