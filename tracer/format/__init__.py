"""The trace format: the only code that knows HDF5. It never imports torch.

h5py is imported at its first use, so that a training script can still configure it beforehand.
"""
