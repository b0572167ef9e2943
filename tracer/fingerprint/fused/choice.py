"""Decides for each device whether fingerprints come from the Triton kernel or torch operators.

The kernel is used once it has passed a self-test there, and never again after it has failed.
"""

import os
import threading
from collections import deque

import torch

from ranktrace._tracer.fingerprint import accelerator
from ranktrace._tracer.fingerprint.fused.launcher import KernelLauncher
from ranktrace._tracer.fingerprint.fused.self_test import SelfTest
from ranktrace._tracer.launch import variables

_MAX_REASON_LENGTH = 500

# For the trace: each device, with the reason why it does not use the kernel, or "" if it does.
decisions: deque[tuple[str, str]] = deque(maxlen=64)

_choices: dict[torch.device, "KernelChoice"] = {}
_choosing = threading.Lock()


def choice_for(device: torch.device) -> "KernelChoice":
    if device not in _choices:
        with _choosing:
            if device not in _choices:
                _choices[device] = KernelChoice(device)
    return _choices[device]


class KernelChoice:
    """Whether one device uses the kernel. `launcher` is None if it does not."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._self_test: SelfTest | None = None
        self._deciding = threading.Lock()
        self.launcher: KernelLauncher | None = None
        self.obstacle = ""  # why it does not
        try:
            obstacle = _obstacle(device)
            if obstacle:
                self.give_up(obstacle)
            else:
                with accelerator.working_on(device):
                    self.launcher = KernelLauncher(device)
                    self._self_test = SelfTest(self.launcher, device)
        except Exception as error:
            self.fail(error)

    def trusted_launcher(self) -> KernelLauncher | None:
        """Return the launcher, if the kernel has passed its self-test and has not failed since."""
        return None if self.is_self_test_running() else self.launcher

    def is_self_test_running(self) -> bool:
        """Return whether the self-test is still running. Once it is over, act on its result."""
        self_test = self._self_test
        if self_test is None:
            return False
        if not self_test.is_over():
            return True
        with self._deciding:
            if self._self_test is None:  # another thread has decided meanwhile
                return False
            if self_test.has_succeeded():
                decisions.append((str(self._device), ""))
            else:
                self.give_up("the kernel gave wrong results for known tensors")
            self._self_test = None
        return False

    def fail(self, error: Exception) -> None:
        if accelerator.has_failed(self._device):  # that says nothing about the kernel
            self.launcher = None
        else:  # a compiler's message has several lines, and the cause may be in any
            self.give_up(" ".join(str(error).split())[:_MAX_REASON_LENGTH] or type(error).__name__)

    def give_up(self, reason: str) -> None:
        self.launcher = None
        self.obstacle = reason
        decisions.append((str(self._device), reason))


def _obstacle(device: torch.device) -> str:
    """Return why the kernel cannot be used on this device, or an empty string."""
    switch = os.environ.get(variables.TRITON, "").strip()
    if switch.lower() in ("0", "false", "no", "off"):
        return f"{variables.TRITON} is {switch}"
    if not accelerator.suits_triton(device):
        return "it is no NVIDIA GPU of compute capability 8.0 or later"
    if _is_interpreted(device):
        return "Triton's interpreter is on"
    return ""


def _is_interpreted(device: torch.device) -> bool:
    """Return whether Triton would follow a GPU's addresses on the host."""
    import triton

    return bool(triton.knobs.runtime.interpret) and device.type != "cpu"
