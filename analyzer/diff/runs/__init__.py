"""Compares two runs.

diff_runs         chooses the method (by call, by name, or as a resume) and puts the result together
choose_tolerance  turns --exact, --rtol, --noise and the runs' set-up into a tolerance
precision         finds the number format that a run computes in
by_call           compares runs with the same layout, call by call
filters           drops those of its divergences that are incidental or only rounding
"""
