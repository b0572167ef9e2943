"""Where this copy of ranktrace is, so that the processes that it starts can import the same one."""

import os

PACKAGE_FOLDER = os.path.dirname(os.path.abspath(__file__))

# The first lines of a child's `python -c`. They load the package by its path, since putting its
# parent first on `sys.path` would let other installed packages shadow the standard library.
IMPORT_THIS_COPY = f"""
import importlib.util, sys
spec = importlib.util.spec_from_file_location("ranktrace", {PACKAGE_FOLDER!a} + "/__init__.py")
sys.modules["ranktrace"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["ranktrace"])
"""
