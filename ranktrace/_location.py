"""Where this copy of ranktrace is, so that the processes that it starts can import the same one."""

import os

PACKAGE_FOLDER = os.path.dirname(os.path.abspath(__file__))
# The entry of `sys.path` under which `import ranktrace` finds this copy.
SEARCH_PATH_ENTRY = os.path.dirname(PACKAGE_FOLDER)
