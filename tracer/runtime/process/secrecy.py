"""Hides this process's tokens and passwords in any text that quotes the program.

The secrets are learnt from the command line and the environment; `format/secrets` says how.
"""

import functools
import os
import sys

from ranktrace._tracer.format.secrets.credentials import is_secret
from ranktrace._tracer.format.secrets.redaction import Secrets, placeholder_for
from ranktrace._tracer.launch import secret_store, variables

# A script around this process may have passed on the launch's secrets under any name.
_secrets = Secrets(secret_store.load(os.environ.get(variables.ENTROPY, "")))


def secrets() -> Secrets:
    """Return the secrets, after looking for any that the program has loaded into its environment.

    This is too slow for every step: use `without_secrets` there.
    """
    _secrets.learn(sys.orig_argv, os.environ)
    _secrets.learn([str(word) for word in sys.argv], {})
    return _secrets


@functools.lru_cache(4096)
def without_secrets(text: str, name: str = "") -> str:
    """Return a short, recurring text with its secrets hidden. `name` is its key, if any."""
    return placeholder_for(name) if is_secret(name, text) else _secrets.hide_in_code(text)


secrets()  # before the program can take any out of its environment
