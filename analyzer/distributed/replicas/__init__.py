"""What the ranks of a run should agree on, and where they do not.

partners        the ranks that average their gradients, and the steps that they share
likeness        evidence that ranks hold the same parameter, where no framework says so
sightings       one rank's readings of weights and gradients
moments         those of all replicas at one point of training
drift           the moments that differ and should not
ddp_passes      a model's backward passes under DDP
unsynchronised  why DDP left gradients unequal
reductions      what the trace's reductions say about unequal gradients
same_data       why ranks got the same batches
blending        gradients that are averaged among ranks whose weights differ
"""
