"""`trace rules`: lists the rules and the experiments, or prints the manual of one."""

import click


@click.command()
@click.argument("name", required=False)
def rules(name: str | None) -> None:
    """List the rules and the experiments, or explain one.

    \b
    trace rules
    trace rules ddp-wrapper-bypassed
    """
    from ranktrace._analyzer.report.text import terminal
    from ranktrace._analyzer.report.text.rules import explanation_lines, list_lines
    from ranktrace._analyzer.rules import rule_named, rules_and_experiments

    if name is None:
        terminal.write(list_lines(rules_and_experiments()))
    else:
        terminal.write(explanation_lines(rule_named(name)))
