"""Prints docs/rules.md from the docstrings of rules and experiments. `make docs` runs this."""

from ranktrace._analyzer.check.experiments import all_experiments
from ranktrace._analyzer.check.finding import Category
from ranktrace._analyzer.rules import all_rules

_INTRODUCTION = """\
# Rules

`trace check` applies these rules, and `trace rules NAME` prints one. `make docs` writes this page
from the rules' own text. An **error** is wrong whatever the author meant, a **warning** is almost
always wrong, and an **info** may be a choice. The rules whose names end in `-changed` need
[a good run](check.md#against-a-good-run).

| Rule | Category | Severity | Reports that |
|---|---|---|---|"""

_EXPERIMENTS_INTRODUCTION = """
[`trace verify`](verify.md) applies the rules, and also runs these experiments.

| Experiment | Group | Category | Severity | Reports that |
|---|---|---|---|---|"""


def rules_page() -> str:
    """Return the page as Markdown: tables of all rules and experiments, then their manuals."""
    rows = []
    sections = []
    for rule in sorted(all_rules(), key=lambda rule: list(Category).index(rule.category)):
        link = f"[{rule.name}](#{rule.name})"
        rows.append(f"| {link} | {rule.category} | {rule.severity} | {rule.summary} |")
        sections.append(f"\n## {rule.name}\n\n{rule.documentation}")
    rows.append(_EXPERIMENTS_INTRODUCTION)
    for rule, group, _ in sorted(all_experiments(), key=lambda experiment: experiment.group):
        link = f"[{rule.name}](#{rule.name})"
        rows.append(f"| {link} | {group} | {rule.category} | {rule.severity} | {rule.summary} |")
        sections.append(f"\n## {rule.name}\n\n{rule.documentation}")
    return "\n".join([_INTRODUCTION, *rows, *sections, ""])


if __name__ == "__main__":
    print(rules_page(), end="")
