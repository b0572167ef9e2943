"""The recorder, which runs inside training."""
