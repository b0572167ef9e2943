"""Compares the ranks of one run, in the values that they should share.

diff_ranks     leads, and puts the result together
replicas       weights, gradients and hyperparameters of ranks that hold the same parameters
buffers        the buffers of those ranks, where the trace shows that they should agree
near_replicas  undeclared replicas that a flipped bit parted before they were ever seen equal
collectives    the order and the results of collectives
expected       for `--all`, what differs between ranks and may
"""
