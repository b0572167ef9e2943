"""The warnings of a command that covers all attempts of a run."""

from collections.abc import Sequence

from ranktrace._analyzer.check.attempts import CheckedAttempt, attempt_warnings
from ranktrace._analyzer.report.text import terminal
from ranktrace._cli.output import warn_about


def warn_about_attempts(checked: Sequence[CheckedAttempt]) -> None:
    if len(checked) == 1:
        warn_about(checked[0].run)
    else:
        terminal.write(terminal.warnings(attempt_warnings(checked)), to_stderr=True)
