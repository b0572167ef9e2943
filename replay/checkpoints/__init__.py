"""Reads the checkpoints that a job saved for itself, without torch and without running a pickle.

Keys and file names are never looked at. The recorder's mark of a checkpoint has the hash of each
tensor that training held, and a tensor in a file counts if it has that hash.

- `files.py`          The tensors in a file of any supported format, as arrays on its memory map.
- `torch_archive.py`  The format of `torch.save`, which distributed checkpoints use too.
- `matching.py`       Finds the tensors that a mark names among those.

`planning/checkpoints.py` chooses a checkpoint with these, and `agent/checkpoint.py` restores it.
"""
