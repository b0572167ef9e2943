"""Offline analysis of recorded runs. Never imports torch.

Each folder builds only on those above it, and its `__init__.py` describes its files.

trace/            opens a run: ranks, steps, events, and an index of each rank
workers/          does the work for each rank on other processes
compare/          the alignment, distance and tolerances that every comparison uses
training/         what happened on one rank: gradients, forward passes, schedules, checkpoints
distributed/      what the ranks did together: collectives, replicas, DDP, hangs
diff/             `trace diff`: where two ranks or two runs first differ
check/, rules/    `trace check`: its engine, and one file for each rule
report/, export/  text, JSON and HTML; Parquet, Perfetto and packs

words.py formats numbers and lists for the messages of all of them.
"""
