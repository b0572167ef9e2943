"""Use `confine` as the replay does, with some system calls refused, as a container would."""

import json
import subprocess
import sys
from pathlib import Path

from seccomp import refuse

from ranktrace._replay.sandbox.confine import confine
from ranktrace._replay.sandbox.wrapping import NOT_OVERLAID_FILE_SYSTEMS, SandboxUnavailable


def main(command, cwd, env, writable, network, refused, not_overlaid, hidden, replaced, shared):
    NOT_OVERLAID_FILE_SYSTEMS.extend(not_overlaid)
    for syscall in refused:
        refuse(syscall)
    try:
        with confine(
            command,
            cwd=Path(cwd),
            env=env,
            writable=[*map(Path, writable)],
            network=network,
            hidden=hidden,
            shared=Path(shared) if shared else None,
            replaced={path: text.encode() for path, text in replaced.items()},
        ) as confined:
            done = subprocess.run(
                confined.command,
                cwd=cwd,
                env=confined.env,
                start_new_session=True,
                capture_output=True,
                text=True,
                timeout=180,
            )
            outside = {"blocked": confined.blocked(), "exposure": confined.exposure}
    except SandboxUnavailable as error:
        return {"method": None, "reason": str(error)}
    outcome = {"status": done.returncode, "stdout": done.stdout, "stderr": done.stderr}
    outcome |= outside
    return {"method": confined.method, "caveats": confined.caveats, "env": confined.env, **outcome}


print(json.dumps(main(**json.loads(sys.argv[1]))))
