"""Rewrites a test program for a GPU, so that the programs need no second copy.

Each tensor and module that the program makes is moved there, and the lines keep their numbers.
"""

import ast
import os

_FACTORIES = {
    *("arange", "as_tensor", "empty", "eye", "from_numpy", "full", "linspace", "logspace"),
    *("ones", "rand", "randint", "randn", "randperm", "tensor", "zeros", "hann_window"),
}
_REPLACEMENTS = {
    # Without a dtype, autocast means bfloat16 on a CPU and float16 on a GPU.
    'autocast("cpu")': 'autocast("cpu", torch.bfloat16)',
    '"cpu"': '"cuda"',
    ".numpy()": ".cpu().numpy()",
    "use_cpu=True": "dataloader_pin_memory=False",
    '"use_cpu": True': '"dataloader_pin_memory": False',
    "cpu=True": "cpu=False",
}
_IMPORT = "from tests.gpu.placing import placed as _placed; "


def for_gpu(source):
    if os.environ.get("GPU_STAND_IN") != "1":
        for old, new in _REPLACEMENTS.items():
            source = source.replace(old, new)
    tree = ast.parse(source)
    insertions = []
    for call in _calls_that_make_something(tree):
        insertions.append((call.lineno, call.col_offset, b"_placed("))
        insertions.append((call.end_lineno, call.end_col_offset, b")"))
    lines = source.encode().splitlines(keepends=True)  # the tree's columns count bytes
    for number, column, text in sorted(insertions, reverse=True):
        lines[number - 1] = lines[number - 1][:column] + text + lines[number - 1][column:]
    return _IMPORT + b"".join(lines).decode()


def _calls_that_make_something(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Call):
            owner, _, name = ast.unparse(node.func).rpartition(".")
            is_constructor = name[0].isupper() or name in ("from_config", "from_pretrained")
            if is_constructor or (owner == "torch" and name in _FACTORIES):
                yield node
