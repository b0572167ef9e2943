"""The rules' own documentation."""

from collections.abc import Iterable

from rich.text import Text

from ranktrace._analyzer.check.rule import Rule
from ranktrace._analyzer.report.text.terminal import Lines, paragraph


def list_lines(rules: Iterable[Rule]) -> Lines:
    for rule in rules:
        yield _title(rule)
        yield from paragraph(rule.summary, "  ")


def explanation_lines(rule: Rule) -> Lines:
    yield _title(rule)
    yield Text()
    in_code = False
    for line in rule.documentation.splitlines():
        if line.startswith("```"):
            in_code = not in_code
        elif in_code:
            yield Text(f"    {line}", "cyan")
        else:
            parts = enumerate(line.split("**"))
            yield Text.assemble(*((part, "bold" if index % 2 else "") for index, part in parts))


def _title(rule: Rule) -> Text:
    facts = f"  {rule.severity}, {rule.category}{', with --against' * rule.needs_good_run}"
    return Text.assemble((rule.name, "bold"), (facts, "dim"))
