"""Builds the fingerprint kernel. Everything else about the package is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup  # type: ignore[import-untyped]

KERNEL = Path("tracer/fingerprint/kernel")

# These come after the user's CFLAGS and undo fast-math there. It would hide NaNs from the kernel,
# and link in start-up code that turns on flush-to-zero for the whole training process.
STRICT_MATH = ["-O3", "-fno-fast-math", "-fno-unsafe-math-optimizations"]

setup(
    ext_modules=[
        Extension(
            "ranktrace._tracer.fingerprint._kernel",
            sources=sorted(map(str, KERNEL.glob("*.c"))),
            depends=sorted(map(str, KERNEL.glob("*.h"))),
            libraries=["m"],
            # Nothing reads the exception flags, and with that promise comparisons are vectorised.
            extra_compile_args=[
                "-std=c11",
                "-fvisibility=hidden",
                *STRICT_MATH,
                "-fno-trapping-math",
            ],
            extra_link_args=STRICT_MATH,
            # Without a compiler the install goes on, and fingerprints come from NumPy.
            optional=True,
            # It is a plain shared library, so one wheel serves every Python.
            py_limited_api=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
