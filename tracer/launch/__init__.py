"""Starts a command with the recorder injected. Every Python process of the job imports this."""
