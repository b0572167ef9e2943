"""Explains what a diff has found.

first_tensor    takes a closer look at the tensor of the first divergence
elements        gives exact figures for it, if both sides kept its values
origin          between runs, what the first divergence comes from
blame           within a run, which rank caused it, from each rank's `blame_evidence`
abnormal_end    where a side hung or died
"""
