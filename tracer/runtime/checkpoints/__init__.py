"""What a checkpoint holds, for the probe `checkpoints` and the adapters of other file formats.

saved_tensors.py    finds and fingerprints the tensors in an object that is serialised
optimizer_state.py  an optimizer's parameters and state, when it is saved and when it is resumed
marks.py            the little that a replay needs besides a checkpoint, in order to start from it
mark_contents.py    what such a mark holds
save_notices.py     how ranks that save nothing hear that rank 0 has
"""
