"""Whether a device's tensors go to the kernel. Once it has failed there, they never do again."""

import os
import threading
from collections import deque

import torch

from ranktrace._tracer.fingerprint import accelerator
from ranktrace._tracer.fingerprint.fused.launcher import Launcher
from ranktrace._tracer.fingerprint.fused.self_test import SelfTest
from ranktrace._tracer.launch import variables

# For the trace: a device, and why it does without the kernel, or nothing if it has it.
decisions: deque[tuple[str, str]] = deque(maxlen=64)

_choices: dict[torch.device, "Choice"] = {}
_choosing = threading.Lock()


def choice_for(device: torch.device) -> "Choice":
    if device not in _choices:
        with _choosing:
            if device not in _choices:
                _choices[device] = Choice(device)
    return _choices[device]


class Choice:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._trial: SelfTest | None = None
        self.launcher: Launcher | None = None  # not to be used while it `is_on_trial`
        try:
            if obstacle := _obstacle(device):
                self.give_up(obstacle)
            else:
                self.launcher = Launcher(device)
                self._trial = SelfTest(self.launcher, device)
        except Exception as error:
            self.fail(error)

    def is_on_trial(self) -> bool:
        if (trial := self._trial) is None:
            return False
        if not trial.is_over():
            return True
        if trial.has_succeeded():
            decisions.append((str(self._device), ""))
        else:
            self.give_up("the kernel gave wrong results for known tensors")
        self._trial = None
        return False

    def fail(self, error: Exception) -> None:
        self.give_up(str(error).strip()[:500] or type(error).__name__)

    def give_up(self, reason: str) -> None:
        self.launcher = None
        decisions.append((str(self._device), reason))


def _obstacle(device: torch.device) -> str:
    switch = os.environ.get(variables.TRITON, "").strip()
    if switch.lower() in ("0", "false", "no", "off"):
        return f"{variables.TRITON} is {switch}"
    if not accelerator.suits_triton(device):
        return "it is no NVIDIA GPU of compute capability 8.0 or later"
    import triton

    # The interpreter would follow the table's addresses on the host.
    is_interpreted = triton.knobs.runtime.interpret
    return "Triton's interpreter is on" if is_interpreted and device.type != "cpu" else ""
