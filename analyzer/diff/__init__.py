"""Finds where two ranks or two runs part ways. `entry.diff` is the way in, with `sides`.

The result      comparison, parts
Shared          calls, order, wholes, closer, elements, stops
Ranks of a run  `ranks` leads: replicated, near_replicas, buffers, collectives, expected; then
                blame and testimony
Two runs        `runs` leads: setups, then by_call with sifting, or else by_name with views,
                correspondence, global_batches and hyperparameters; then origins
A resume        resumes, restoration
What counts     strictness, tolerance, precision
Large runs      sampling/ and shortcut choose the few ranks that must be read
"""
