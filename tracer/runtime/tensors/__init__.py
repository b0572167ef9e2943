"""From the user's tensors to fingerprints and stored copies.

named.py          finds tensors in nested values, and the plain pieces of sharded or wrapped ones
swapping.py       drops weak references to tensors before `swap_tensors`
tensor_list.py    a list of named tensors whose names are interned, so that work on them is cached
fingerprints.py   takes the fingerprints of such a list
host_copies.py    copies tensors to the host without waiting for a device
tensor_bundle.py  gathers whole tensors and plain data for one tensor file
"""
