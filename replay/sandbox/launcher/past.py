"""Inside the finished view, rewrite the replaced files, and see that the hidden ones are gone."""

import os
import shutil

from ranktrace._replay.sandbox.launcher.plan import SandboxPlan


def turn_back(plan: SandboxPlan) -> list[str]:
    """Return the caveats. The plan names no path in a folder that is really writable."""
    failed = list(filter(os.path.lexists, plan.hidden))
    for path, content in plan.replaced.items():
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            shutil.copyfile(content, path)
        except OSError:
            failed.append(path)
    names = ", ".join(map(repr, failed[:5]))
    return [f"These could not be put back as they were: {names}."] if failed else []
