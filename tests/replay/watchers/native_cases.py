"""What the cases of tests/programs/native_kernels.py must be traced to, on any device."""

from tests.commands import PROGRAMS

SCRIPT = PROGRAMS / "native_kernels.py"
EXPECTED = {
    "a_function": ("Log.forward", "native"),
    "a_functions_backward": ("Log.backward", "native"),
    "triton_in_a_function": ("log_kernel", "native"),
    "triton_in_place": ("log_kernel", "native"),
    "triton_into_dirty_memory": ("log_kernel", "native"),
    "a_bare_extension": ("", "native"),
    "an_extension_into_zeros": ("", "native"),
    "passed_on_by_a_function": ("aten.sqrt.default", "computed"),
    "passed_on_by_triton": ("aten.sqrt.default", "computed"),
    "passed_on_by_an_extension": ("aten.sqrt.default", "computed"),
    "an_op_inside_the_function": ("aten.sqrt.default", "computed"),
    "beside_a_nan_that_is_not_used": ("Log.forward", "native"),
    "garbage_read_by_an_op": ("aten.empty_like.default", "uninitialised"),
    "garbage_read_by_a_kernel": ("aten.empty_like.default", "uninitialised"),
    "with_deterministic_algorithms": ("Log.forward", "native"),
}


def culprit_line(case):
    for number, line in enumerate(SCRIPT.read_text().splitlines(), start=1):
        if case in line.partition("# culprit:")[2].split():
            return number
    raise LookupError(case)
