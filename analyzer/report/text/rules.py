"""Renders `trace rules`: the list of all rules, or the manual of one."""

from collections.abc import Iterable

from rich.text import Text

from ranktrace._analyzer.check.rule import Rule
from ranktrace._analyzer.report.text.terminal import Lines, paragraph


def list_lines(rules: Iterable[Rule]) -> Lines:
    """Yield each rule's name and summary."""
    for rule in rules:
        yield _title(rule)
        yield from paragraph(rule.summary, "  ")


def explanation_lines(rule: Rule) -> Lines:
    """Yield a rule's manual. Of its Markdown, code blocks and bold text are rendered."""
    yield _title(rule)
    yield Text()
    in_code = False
    for line in rule.documentation.splitlines():
        if line.startswith("```"):
            in_code = not in_code
        elif in_code:
            yield Text(f"    {line}", "cyan")
        else:
            yield _with_bold(line)


def _with_bold(line: str) -> Text:
    text = Text()
    for index, part in enumerate(line.split("**")):
        is_between_stars = index % 2 == 1
        text.append(part, "bold" if is_between_stars else "")
    return text


def _title(rule: Rule) -> Text:
    facts = f"  {rule.severity}, {rule.category}"
    if rule.needs_good_run:
        facts += ", with --against"
    if rule.is_experiment:
        facts += ", with trace verify"
    return Text.assemble((rule.name, "bold"), (facts, "dim"))
