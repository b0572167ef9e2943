"""Says in one line what `make gpu` lacks here."""

import importlib.util
import sys

_PACKAGES = [
    *("click", "h5py", "jinja2", "msgspec", "numpy", "pandas", "psutil", "pyarrow", "rich"),
    *("filelock", "hypothesis", "pytest", "torch", "triton", "xdist"),
]

if missing := [name for name in _PACKAGES if not importlib.util.find_spec(name)]:
    sys.exit(f"make gpu: {sys.executable} lacks {', '.join(missing)}; choose another with PYTHON=")

import torch  # noqa: E402

if not torch.cuda.is_available():
    sys.exit(f"make gpu: torch {torch.__version__} finds no GPU")
