"""The global state that decides whether two runs compute the same bits.

rng.py          reads and hashes the states of random number generators
seeding.py      gives an unseeded program repeatable seeds
draw_finder.py  finds the function that draws random numbers in a forward pass in eval mode
numerics.py     reads and restores torch's numeric settings, such as TF32
"""
