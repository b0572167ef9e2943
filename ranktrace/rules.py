"""What a file of own rules imports. `trace check --rules FILE` loads it; see docs/check.md."""

from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import rule
from ranktrace._analyzer.trace.sites import site

__all__ = ["Category", "Fault", "Severity", "rule", "site"]
