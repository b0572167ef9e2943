"""Compares two runs by the names of whole tensors, however each is spread over ranks.

by_name       leads, step by step
step_view     one step of a run as a single process would have seen it
comparable    which tensors and steps of the two runs can be compared
global_batch  the samples that all ranks and micro-batches of a step were given
"""
