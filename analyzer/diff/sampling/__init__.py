"""Chooses the few ranks of a large run whose events a diff must read.

Most ranks make the same calls and hold the same values as some other rank. Workers tell that from
the ranks' indexes, and the ordinary diff then reads one or two ranks of each kind. docs/scale.md
says what this costs in each case.

one_run              chooses the ranks for a diff within one run; start here
profiles             what a worker reports of one rank for that
selection            picks ranks from those reports as they come in
undeclared_replicas  infers replicas from the first steps of all ranks
two_runs             chooses the pairs of ranks for a diff of two runs
eligibility          whether two runs can be compared on a few pairs at all
partial_runs         a run with only some ranks, or with stand-ins for the others
partial_ranks        a rank with only some of its steps
rank_tasks           runs a function of each rank's index on the workers
"""
