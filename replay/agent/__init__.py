"""The half of replay that runs inside training. Its files are loaded by path, and stand alone."""
