"""Run a command so that its writes appear to succeed but never reach the user's files."""

from .methods import confine
from .wrapping import Confined, SandboxUnavailable

__all__ = ["Confined", "SandboxUnavailable", "confine"]
