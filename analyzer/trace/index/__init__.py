"""The index of a rank: what is compared across ranks, as NumPy columns instead of event objects.

rank_index   `RankIndex`, which holds the tables below; start here
steps        a row for each step, and where in the file its events are
readings     a row for each reading of weights or gradients that replicas must agree on
collectives  a row for each collective call
sums         sketches of what ranks add up, and of the results
signatures   a hash for each step, which is equal for steps that repeat each other
calls        the order of a rank's calls, straight from the file, for a diff of many ranks
columns      reads a file's tables as columns, for the modules above
"""
