"""Tensor fingerprints, as docs/fingerprints.md defines them. Start at `tensors`.

Importing this package, `placement`, `reference` or `native` does not import torch.
"""
