"""The public names for users' own rules, which `trace check --rules FILE` loads.

docs/check.md shows how to write one.
"""

from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import rule
from ranktrace._analyzer.trace.sites import site

__all__ = ["Category", "Fault", "Severity", "rule", "site"]
