"""One file for each subcommand of `trace`. A command's docstring is its help text.

`main` imports all of these files. So that `trace --help` and Tab completion stay quick, each
imports the analyzer, the tracer and replay only inside its functions.

A command returns its exit status: 1 for a finding or a difference, and otherwise 0 or None. It
raises `TraceError` for what the user must correct, which gives status 2.
"""
