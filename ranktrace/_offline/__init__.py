"""The part of the API that reads traces. Importing it makes our other packages safe to use.

A program may well have a `tracer`, an `analyzer` or a `replay` of its own. So ours are loaded as
submodules of this package.
"""

import os
import sys

from .. import _link

_PACKAGES = ("tracer", "analyzer", "replay")
_HOME = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))


def _goes_by_its_own_name() -> bool:
    """As in the `trace` command, whose classes a file of own rules must get."""
    file = getattr(sys.modules.get("analyzer"), "__file__", None) or os.devnull
    return os.path.realpath(os.path.dirname(file)) == os.path.realpath(f"{_HOME}/analyzer")


if not _goes_by_its_own_name():
    _aliases = {name: f"{__name__}.{name}" for name in _PACKAGES}
    _link.module("launch.aliases").install("ranktrace._", _aliases)
