"""What a checkpoint holds, for the probe `checkpoints` and the adapters of other file formats.

saved_tensors.py    finds and fingerprints the tensors in an object that is serialised
optimizer_state.py  an optimizer's parameters and state, when it is saved and when it is resumed
"""
