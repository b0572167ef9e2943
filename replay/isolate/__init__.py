"""Explains a replay: which op is at fault, and why the replay is not exact if it is not.

- `find_fault.py`         Picks the fault out of the agents' reports.
- `differing_op.py`       Finds the first op that differs between two replays of a step.
- `find_cause.py`         Tells changed source, data or software from nondeterminism and corruption.
- `unrecorded_inputs.py`  Lists what the script reads that the recording does not hold.
"""
