"""Replicas: the ranks that should hold the same weights and gradients, and where they do not.

inference        replica groups, and the evidence for those that no framework declares
sync_points      the readings of all replicas at one point of training
drift            the sync points at which replicas differ, and whether the program means them to
fixed_state      buffers and frozen parameters that differ from the start
ties             one weight that several ranks hold under different names
unequal_weights  gradients that are averaged among ranks whose weights differ
"""
