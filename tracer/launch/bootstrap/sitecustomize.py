"""The only file that `trace record` puts on PYTHONPATH. Python imports it at start-up.

Any Python on the machine may run it, however old, so it stays plain and never raises.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _inject():  # type: () -> None
    import importlib
    import importlib.util

    # Under a private name, because `tracer` may be one of the user's own modules.
    package = os.path.dirname(os.path.dirname(_HERE))
    spec = importlib.util.spec_from_file_location("_ranktrace", package + "/__init__.py")
    assert spec is not None
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    importlib.import_module("_ranktrace.launch.inject").start()


def _run_hidden_sitecustomize():  # type: () -> None
    """Import the sitecustomize that Python would have found without us."""
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
if sys.version_info >= (3, 11) and "_ranktrace" not in sys.modules:
    try:
        _inject()
    except Exception as error:
        sys.stderr.write("trace: this process is not recorded: " + repr(error) + "\n")
_run_hidden_sitecustomize()
