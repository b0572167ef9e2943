"""Stands in for TransformerEngine, which cannot be imported without a GPU."""
