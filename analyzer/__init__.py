"""Offline analysis of recorded runs. Never imports torch. Private to ranktrace."""
