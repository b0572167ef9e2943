"""Writes docs/rules.md from the rules' own documentation: `make docs`."""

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


def rules_page() -> str:
    rules = sorted(all_rules(), key=lambda rule: list(Category).index(rule.category))
    rows = [f"| [{r.name}](#{r.name}) | {r.category} | {r.severity} | {r.summary} |" for r in rules]
    sections = [f"\n## {rule.name}\n\n{rule.documentation}" for rule in rules]
    return "\n".join([_INTRODUCTION, *rows, *sections, ""])


if __name__ == "__main__":
    print(rules_page(), end="")
