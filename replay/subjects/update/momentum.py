"""Measures the momentum of an optimizer whose updates are linear in the gradients."""

import torch

from ranktrace._replay.subjects.update.trials import WeightPath, moves

_TOLERANCE = 1e-4  # a trial is exact to 1e-5 even in float32
_FEWEST_ELEMENTS = 4  # with fewer, any three coefficients may fit by chance


def kept_share(path: WeightPath) -> float | None:
    """Return `a` if `step[t] = a * step[t-1] + b * gradient[t] + c * gradient[t-1]` throughout.

    Heavy-ball, dampened, Nesterov and quasi-hyperbolic momentum all have this form. None if the
    optimizer has not, or keeps nothing. The first update is left out, as it is not dampened.
    """
    if path.start.numel() < _FEWEST_ELEMENTS or not moves([path]):
        return None
    steps = path.steps / path.steps.norm()
    gradients = path.gradients / path.gradients.norm()
    target = steps[2:].reshape(-1, 1)
    terms = torch.stack([steps[1:-1], gradients[2:], gradients[1:-1]], dim=-1).reshape(-1, 3)
    shares = []
    for used in (terms[:, 1:], terms):
        solution = torch.linalg.lstsq(used, target).solution
        if (used @ solution - target).norm() < _TOLERANCE:
            shares.append(float(solution[0]))
    return shares[0] if len(shares) == 1 else None
