"""Two jobs of the probe `collectives` that outlast the call of a collective.

device_progress.py  when a GPU reaches each queued collective, and when it is done with it
kept_results.py     `--keep collectives`: the tensors that each collective delivers
"""
