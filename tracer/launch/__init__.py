"""Starts a command with the recorder injected into each of its Python processes.

supervisor/     runs in the `trace record` process: starts the command and owns its folder
inject          the start-up sequence of each Python process, called by `ranktrace/_bootstrap`
startup/        the parts of that sequence: process keys, seeds, import hooks, config files

Both sides use:

variables       the environment variables through which they talk, and those that a trace keeps
background      threads for work on a folder that may stop answering
stop_markers    files that say why a process stopped recording
secret_store    the secrets that were removed from a trace, kept for this user's replays
"""
