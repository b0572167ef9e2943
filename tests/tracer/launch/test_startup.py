"""What every Python process of a recorded command loads before the script."""

import sys

from tests.commands import ROOT, run


def test_nothing_that_keeps_the_functions_of_os_is_loaded_before_the_sandbox_patches_them(tmp_path):
    program = (
        "import sitecustomize, sys; "
        "print('ranktrace._tracer.launch.inject' in sys.modules); "
        "print({'glob', 'pathlib'} & {*sys.modules})"
    )
    bootstrap = str(ROOT / "ranktrace/_bootstrap")
    done = run(sys.executable, "-S", "-c", program, cwd=tmp_path, PYTHONPATH=bootstrap)
    assert done.stdout == "True\nset()\n", done.stderr
