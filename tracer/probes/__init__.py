"""One file for each thing observed. Each has `install(recorder)` and is found by being here.

A probe records facts and never judges them, so that tomorrow's rules work on today's traces.
"""
