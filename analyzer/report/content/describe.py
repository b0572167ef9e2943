"""These have moved."""

from ranktrace._analyzer.report.content.comparison import describe_compared, describe_divergence
from ranktrace._analyzer.report.content.formatting import format_number
from ranktrace._analyzer.report.content.run import describe_run

__all__ = ["describe_compared", "describe_divergence", "describe_run", "format_number"]
