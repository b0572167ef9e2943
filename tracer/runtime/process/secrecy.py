"""The secrets of this process. Whatever quotes the program's own words passes through them."""

import functools
import os
import sys

from ranktrace._tracer.format.secrets.credentials import is_secret
from ranktrace._tracer.format.secrets.redaction import Secrets, placeholder_for
from ranktrace._tracer.launch import secret_store, variables

# A script around this process may have passed on the launch's secrets under any name.
_secrets = Secrets(secret_store.load(os.environ.get(variables.ENTROPY, "")))


def secrets() -> Secrets:
    """Looks again, since a program may load more into its environment. Too slow for every step."""
    _secrets.learn(sys.orig_argv, os.environ)
    _secrets.learn([str(word) for word in sys.argv], {})
    return _secrets


@functools.lru_cache(4096)
def without_secrets(text: str, name: str = "") -> str:
    """For short texts that recur. `name` is what the program calls it."""
    return placeholder_for(name) if is_secret(name, text) else _secrets.hide_values(text)


secrets()  # before the program can take any out of its environment
