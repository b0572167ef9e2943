"""The parts of the probe `collectives`.

operators.py         the operators of c10d, and what a call's arguments say
premul_factor.py     the factor of a `premul_sum`
unwaited_results.py  the memory that collectives may still be writing, which no probe may read
device_progress.py   when a GPU reaches each queued collective, and when it is done with it
kept_results.py      `--keep collectives`: the tensors that each collective delivers
"""
