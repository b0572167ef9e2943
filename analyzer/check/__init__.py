"""Applies the rules in `analyzer/rules/` to a run: all of `trace check` but its output.

engine        `check`, which runs the rules on one attempt and orders their findings; start here
attempts      checks every attempt of a run
follow        checks a run repeatedly while it is being recorded
rule          the decorator `@rule`, and what a rule is
finding       the `Fault` that a rule yields, and the `Finding` that is reported
first_fault   makes one fault of those that ranks find with their own numbers
needs         the evidence that a rule can ask for
gaps          which faults a gap in the trace puts in doubt
config        the user's settings, which `config_file` reads
expectations  the `[expect]` table of those settings
experiments   the names and manuals of the experiments of `trace verify`
resumed_state compares the weights and optimizer state at a resume with those at its checkpoint
user_rules    loads the files of `--rules`
stale_copies/ the faults of the rule `copy-does-not-follow`
baseline/     compares a run with good runs, for `--against`
"""
