from analyzer.finding import Category, Fault, Severity, site
from analyzer.rule import rule

__all__ = ["Category", "Fault", "Severity", "rule", "site"]
