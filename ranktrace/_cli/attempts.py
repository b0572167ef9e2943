"""The warnings of a command that covers all attempts of a run."""

from collections.abc import Sequence

from ranktrace._analyzer.report.text import terminal
from ranktrace._analyzer.verdicts import Checked, warnings_of
from ranktrace._cli.output import warn_about


def warn_about_attempts(checked: Sequence[Checked]) -> None:
    if len(checked) == 1:
        warn_about(checked[0].run)
    else:
        terminal.write(terminal.warnings(warnings_of(checked)), to_stderr=True)
