"""What a snapshot holds, so that a replay can resume from it. `probes/snapshots.py` says when.

What is stored
    training_state.py  gathers weights, optimizers, schedulers, generators and the user's state
    user_state.py      finds the variables and attributes of the user's program
    rl_state.py        environments and replay buffers
    rng_marks.py       generator states from earlier moments, which decide the coming batches

How it gets to the disk, each large tensor only once
    collector.py       takes a snapshot, and decides when each tensor is copied to the host
    pending.py         one snapshot, until each of its shared files has a writer
    sharing.py         groups large tensors into shared files, which are named by their hashes
    claims.py          settles which rank writes a shared file
    steadiness.py      learns which tensors can be copied later
    checked_copies.py  copies and writes them, if their hashes are still right

Whether it fits
    room.py            the checks of disk and memory, and what the user is told
    copy_memory.py     the host memory that copies may take
    errors.py          why one snapshot is not taken
"""
