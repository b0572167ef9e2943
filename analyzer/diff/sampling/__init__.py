"""Chooses the few ranks of a large run whose events a diff must read.

Most ranks make the same calls and hold the same values as another one. Workers tell that from
columns of roll-up hashes, and the ordinary diff then reads one or two ranks of each kind.

`ranks` does it within one run, and `pairs` for two runs.
"""
