"""Training under DistributedDataParallel.

backward_passes  each backward pass of a wrapped model, with its forward passes and all-reduces
unsynchronised   gradients that DDP should have averaged and did not, by cause
"""
