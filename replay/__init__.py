"""Runs a recorded step again and proves that it is the same step. Private to ranktrace."""
