"""Finds where two ranks or two runs part ways."""
