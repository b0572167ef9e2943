"""The trace format: the only code that knows HDF5. Never imports torch."""
