"""What a file of own rules imports. `trace check --rules FILE` loads it; see docs/check.md."""

from ranktrace._analyzer.check.finding import Category, Fault, Severity, site
from ranktrace._analyzer.check.rule import rule

__all__ = ["Category", "Fault", "Severity", "rule", "site"]
