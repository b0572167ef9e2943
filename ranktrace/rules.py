"""What a file of own rules imports. `trace check --rules FILE` loads it; see docs/check.md."""

from ._offline.rules import Category, Fault, Severity, rule, site

__all__ = ["Category", "Fault", "Severity", "rule", "site"]
