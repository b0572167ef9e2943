"""Keeps the weights from which a step's first NaN came, so that a replay can make it again.

A device's replay drifts from the recording, and a NaN may need the very same weights. But the host
hears of the NaN late, when the update that spoils them is queued. `probes/black_box.py` uses this.

weights.py      decides who copies the weights, and stores them
device_copy.py  has the device copy them by itself, if a loss or a gradient is not finite
kernel.py       the Triton kernel for that
room.py         how much memory and disk they may take
"""
