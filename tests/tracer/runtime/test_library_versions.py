"""The versions of NVIDIA's libraries, for which small ones with the same functions stand in."""

import ctypes
import shutil
import subprocess

import pytest
import torch

from ranktrace._tracer.runtime.process.libraries import loaded_library_versions

LIBRARIES = {
    "libcuda.so.580.65.06": "int unused;",
    "libcublasLt.so.13": "long cublasLtGetVersion(void) { return 130100; }",
    "libnccl.so.2": "int ncclGetVersion(int *version) { *version = 22809; return 0; }",
    # The real one aborts if it cannot load its other parts.
    "libcudnn.so.9": "void abort(void); long cudnnGetVersion(void) { abort(); }",
    "libcudnn_graph.so.9": "long cudnnGetVersion(void) { return 91002; }",
}


def test_each_loaded_library_is_asked_for_its_version(tmp_path):
    if torch.version.cuda or not shutil.which("cc"):
        pytest.skip("needs a C compiler, and a torch that has not loaded the real libraries")
    for name, source in LIBRARIES.items():
        build = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / name]
        subprocess.run(build, input=source, text=True, check=True)
    assert loaded_library_versions() == {}

    for name in LIBRARIES:
        ctypes.CDLL(tmp_path / name)

    assert loaded_library_versions() == {
        "NVIDIA driver": "580.65.06",
        "cuBLAS": "13.1.0",
        "cuDNN": "9.10.2",
        "NCCL": "2.28.9",
    }
