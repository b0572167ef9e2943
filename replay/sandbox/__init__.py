"""Run a command so that its writes appear to succeed but never reach the user's files."""

from .methods import Confined, SandboxUnavailable, confine

__all__ = ["Confined", "SandboxUnavailable", "confine"]
