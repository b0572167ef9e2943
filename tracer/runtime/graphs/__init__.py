"""Records the calls inside a CUDA graph, which compute nothing when Python makes them.

They are left out of the trace while the graph is captured, and written into it at each replay. So
a replayed step has the same events as an eager one, and rules need not know about graphs.

capture   collects the calls and their readings during a capture
readings  refers to the tensors of one reading without keeping them alive
playback  writes the calls and takes the readings around a replay
"""
