"""`trace diff`: finds where two ranks or two runs first differ. `entry.diff` is the way in.

entry       opens the two sides and chooses between `ranks/` and `runs/`
ranks/      the ranks of one run, in what they should share
runs/       two runs: chooses the tolerance and the method, and compares alike runs call by call
layouts/    two runs that divide the work differently, by the names of whole tensors
resume/     a run that continues another from a checkpoint
setup/      what two runs were given differently: arguments, versions, files
explain/    the first divergence in detail: its elements, its origin, the rank to blame
sampling/   chooses the few ranks of a large run that must be read
call_order  the steps in which two sides make different calls
tolerance   decides which gaps between two runs are only rounding
result      `DiffResult`, which the renderers read; `sections` has the records in it

The building blocks, which replays and `check --against` share, are in `analyzer/compare`.
"""
