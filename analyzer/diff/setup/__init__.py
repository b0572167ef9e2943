"""Lists what two runs were set up with differently. That alone is no divergence.

differences  arguments, versions, settings, seeds, loaders, hyperparameters and parameters
files        configuration files and source files
layout       whether the runs divide the work differently between ranks and micro-batches
"""
