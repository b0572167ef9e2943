"""Private parts of `torch.optim`: an optimizer's flags, and the hooks around its `step`."""

import contextlib
import sys
from collections.abc import Iterator

# The attributes in which torch notes that an optimizer has stepped, and has given a warning.
OWN_FLAGS = ("_opt_called", "_warned_capturable_if_run_uncaptured")


def is_hook_table(attribute: str) -> bool:
    """Return whether an optimizer keeps hooks in the attribute of this name."""
    return attribute.startswith("_optimizer_") and attribute.endswith("_hooks")


@contextlib.contextmanager
def global_step_hooks_off() -> Iterator[None]:
    """Keep the hooks that are registered for all optimizers from seeing a step."""
    module = sys.modules["torch.optim.optimizer"]
    tables = (module._global_optimizer_pre_hooks, module._global_optimizer_post_hooks)
    contents = [dict(table) for table in tables]
    for table in tables:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in zip(tables, contents, strict=True):
            table.update(hooks)
