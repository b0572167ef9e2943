"""Runs a recorded step again, proves that it is the same step, and finds the op at fault.

`api.py` is the way in. It goes through these stages, in this order:

1. `planning/`    Which step and ranks, from which snapshots, and whether the command may run.
2. `attempt/`     Runs the recorded command once, in the `sandbox/`, with the `agent/` in each rank.
3. `exactness.py` Compares the attempt's trace with the recording.
4. `fallback.py`  Tries slower ways to reach the step, until one is exact.
   `nondeterminism.py` says when none can be, and `recurrence.py` if the findings came again.
5. `isolate/`     Finds the op at fault, and the cause of a replay that is not exact.

The outcome is a `ReplayResult` (`result.py`) with a `ReplayFault` (`fault.py`), which `render/`
turns into text and JSON. `edited.py` is `--edited`, and `capsule/` saves a step as a file that runs
without the script. `watchers/` looks at single ops, for the agent and for capsules. The `trace`
process and the agents talk through the files of `mailbox.py`.

`checkpoints/` reads the files that the job saved for itself, which can stand in for a snapshot.

`verify/` builds `trace verify` on a replay. It runs the `experiments/` on the step's `subjects/`.
"""
