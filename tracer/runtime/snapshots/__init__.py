"""What a snapshot holds, so that a replay can resume from it. `probes/snapshots.py` says when.

training_state.py  gathers weights, optimizers, schedulers, generators and the user's state
user_state.py      finds the variables and attributes of the user's program
rng_marks.py       generator states from earlier moments, which decide the coming batches
"""
