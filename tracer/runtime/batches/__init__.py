"""Reads a batch, or the arguments of a forward pass, whatever objects hold the data.

contents.py         walks the value: its tensors, and hashes of everything else
class_info.py       says how each class in it can be read without running the user's code
held_batch.py       a copy of a batch that the black box holds in memory
loader_settings.py  the settings of the loader and the sampler that a batch comes from
"""
