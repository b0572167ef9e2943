"""The state of the ranks of a run that hung, crashed or is still running.

device_queue   how far a rank's GPU is with the collectives that its host has queued
waits          the collectives in which ranks were still waiting when they were last seen
root_cause     which wait, or which dead rank, explains a hang
last_position  the call in which, or after which, a rank was last seen
"""
