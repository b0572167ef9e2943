"""The faults of the rule `copy-does-not-follow`, by where the copy lives.

local        a module on the rank that trains its source
restored     tensors that show only when they are copied into the model, or saved
other_ranks  a model on a rank that trains nothing, as for rollouts
"""
