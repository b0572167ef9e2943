"""The building blocks of every comparison: `trace diff`, `check --against`, replays and capsules.

align             pairs the calls of two sides, under a policy for each caller
match_parameters  pairs the models and parameters of two runs
calls             compares one call with its counterpart
divergence        what a comparison yields: divergences, counts and notes
distance          how far apart two tensors are, from their fingerprints
weights           the same for a model's weights, of which an update reads only some
unsharded         the same for tensors that are put together from their shards
sketches          fits one sketch to another, to find a factor or to check a sum
hyperparameters   compares the parameter groups of optimizers
tolerance         the table of distances that count as rounding
"""
