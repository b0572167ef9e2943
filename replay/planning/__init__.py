"""Decides what a replay will run, from the recording alone. Nothing here starts a process.

- `plan.py`         The step, the ranks to verify, and how far each must get.
- `starts.py`       The ways to reach that step, from snapshots or from the beginning.
- `checkpoints.py`  Which of the job's own checkpoints can serve as a snapshot.
- `estimates.py`    How long each of those takes.
- `weights_before_nan.py`  The weights that the recorder kept when the step went NaN.
- `single_rank.py`  Whether one rank can run without its peers.
- `consent.py`      Whether the user recorded this command here, or must be asked.
- `sources.py`      Which source and configuration files have changed since the recording.
- `redacted.py`     Puts back the secrets that a trace lacks, and names what is still missing.
- `leftovers.py`    The files that the job wrote and a replay must not see, with `file_usage.py`.
"""
