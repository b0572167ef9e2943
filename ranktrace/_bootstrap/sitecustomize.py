"""The only file that `trace record` puts on PYTHONPATH. Python imports it at start-up.

Any Python on the machine may run it, however old, so it stays plain and never raises.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_STARTUP_MODULE = "ranktrace._tracer.launch.inject"


def _inject():  # type: () -> None
    import importlib
    import importlib.util

    # By path, because the job's Python may have no ranktrace installed, or another version.
    if "ranktrace" not in sys.modules:
        file = os.path.join(os.path.dirname(_HERE), "__init__.py")
        spec = importlib.util.spec_from_file_location("ranktrace", file)
        assert spec is not None
        assert spec.loader is not None
        package = sys.modules["ranktrace"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(package)
    importlib.import_module(_STARTUP_MODULE).start()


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
if sys.version_info >= (3, 11) and _STARTUP_MODULE not in sys.modules:
    try:
        _inject()
    except Exception as error:
        sys.stderr.write("trace: this process is not recorded: " + repr(error) + "\n")
_run_hidden_sitecustomize()
