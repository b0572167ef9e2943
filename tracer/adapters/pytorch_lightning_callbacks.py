"""Applies `lightning_callbacks.py` to `pytorch_lightning`, which has classes of its own."""

from ranktrace._tracer.adapters.lightning_callbacks import install

__all__ = ["MODULE", "install"]

MODULE = "pytorch_lightning"
