"""The Triton kernel, which fingerprints many tensors in one launch. Start at `choice`.

Only `kernel`, `plain`, `general` and `words` import Triton.
"""
