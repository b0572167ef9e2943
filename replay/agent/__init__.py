"""The half of replay that runs inside training. `boot.py` says how it gets there."""
