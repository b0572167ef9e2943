"""Makes writable mirrors of the caches of Inductor, Triton and torch extensions.

The caches hold the kernels that autotuning chose. With an empty one a replay tunes again, and may
choose kernels that round differently. Compilers write from native code, which is not redirected,
so they cannot work in the user's own caches. A mirror has folders of its own and links to the
user's files, which the sandbox protects as it does any others.
"""

import getpass
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

_INDUCTOR = "TORCHINDUCTOR_CACHE_DIR"
_TRITON = "TRITON_CACHE_DIR"
_TRITON_HOME = "TRITON_HOME"
_EXTENSIONS = "TORCH_EXTENSIONS_DIR"
_OUR_FOLDERS = ("ranktrace-", ".ranktrace-")
_TRITON_HOME_FOLDERS = (".triton/cache", ".triton/override")


def folders(env: Mapping[str, str], cwd: str) -> list[str]:
    """Return the folders in which a process with this environment keeps compiled code."""
    found: list[Path] = []
    for variable, root in _roots(env, cwd).items():
        if variable == _TRITON_HOME:
            found += [root / name for name in _TRITON_HOME_FOLDERS]
        else:
            found.append(root)
    return [os.path.realpath(folder) for folder in found]


def mirror(env: Mapping[str, str], cwd: str, parent: Path) -> dict[str, str]:
    """Make the mirrors in `parent`, unless they are there. Return the variables that name them."""
    variables = {}
    for variable, root in _roots(env, cwd).items():
        # Each node has its own mirror, since the same path is often on a local disk.
        digest = hashlib.sha256(os.fsencode(f"{os.uname().nodename}:{root}")).hexdigest()
        target = parent / f"{variable.lower()}-{digest[:12]}"
        if not target.exists():
            # Ranks start at once, and none may see half a mirror.
            with tempfile.TemporaryDirectory(dir=parent) as staging:
                draft = Path(staging, "draft")
                draft.mkdir()
                _fill(draft, variable, root, is_default=not env.get(variable))
                with suppress(OSError):  # another rank was first
                    draft.rename(target)
        variables[variable] = str(target)
    return variables


def _roots(env: Mapping[str, str], cwd: str) -> dict[str, Path]:
    """Return each cache's folder, as its compiler finds it, by the variable that moves it."""
    home = env.get("HOME") or os.path.expanduser("~")
    defaults = {
        _INDUCTOR: f"{env.get('TMPDIR') or '/tmp'}/torchinductor_{_user_name(env)}",
        _EXTENSIONS: f"{env.get('XDG_CACHE_HOME') or f'{home}/.cache'}/torch_extensions",
        # Setting TRITON_CACHE_DIR instead would also take Inductor's kernels out of its own cache.
        _TRITON if env.get(_TRITON) else _TRITON_HOME: home,
    }
    return {name: Path(cwd, env.get(name) or default) for name, default in defaults.items()}


def _user_name(env: Mapping[str, str]) -> str:
    try:
        name = env.get("LOGNAME") or env.get("USER") or getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        name = f"uid_{os.getuid()}"
    return re.sub(r'[\\/:*?"<>|]', "_", name)


def _fill(draft: Path, variable: str, root: Path, is_default: bool) -> None:
    if variable == _TRITON_HOME:
        for name in _TRITON_HOME_FOLDERS:
            _mirror_tree(root / name, draft / name)
    elif variable == _EXTENSIONS:
        # Only the default folder has a level for the build of torch, such as py312_cu130. The
        # newest build of each extension is taken; if it is for another torch, ninja builds anew.
        extensions = root.glob("*/*/" if is_default else "*/")
        for extension in sorted(extensions, key=os.path.getmtime, reverse=True):
            if not (draft / extension.name).exists():
                _mirror_tree(extension, draft / extension.name, is_rewritten=True)
    else:
        _mirror_tree(root, draft)


def _mirror_tree(source: Path, target: Path, is_rewritten: bool = False) -> None:
    """Link each file. A build folder's sources and logs `is_rewritten` in place, so are copied."""
    for folder, subfolders, names in os.walk(source):
        # A cache may be the temporary folder itself, which holds the mirror.
        subfolders[:] = [name for name in subfolders if not name.startswith(_OUR_FOLDERS)]
        copy = target / os.path.relpath(folder, source)
        copy.mkdir(parents=True, exist_ok=True)
        for name in names:
            if name == "lock" or name.endswith(".lock"):
                continue
            original = os.path.join(folder, name)
            with suppress(OSError):  # a running job has just removed it
                if is_rewritten and not name.endswith((".o", ".so")):
                    shutil.copy2(original, copy / name)
                else:
                    os.symlink(original, copy / name)
