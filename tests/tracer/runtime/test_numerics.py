"""torch's settings are read and put back, whichever of its interfaces set them."""

import json
import sys

from tests.commands import ROOT, run

CHOICES = [
    "torch.set_float32_matmul_precision('high')",
    "torch.set_float32_matmul_precision('medium')",
    "cuda.matmul.allow_tf32 = True; cudnn.allow_tf32 = False",
    "torch.backends.fp32_precision = 'tf32'",
    "torch.backends.fp32_precision = 'ieee'",
    "cuda.matmul.fp32_precision = 'tf32'; cudnn.conv.fp32_precision = 'ieee'",
    "cuda.matmul.allow_bf16_reduced_precision_reduction = (False, False)",
    "cuda.matmul.allow_fp16_reduced_precision_reduction = False",
    "cuda.matmul.allow_fp16_accumulation = True",
    "cudnn.enabled = False; cudnn.benchmark = cudnn.deterministic = True",
    "cuda.enable_flash_sdp(False); cuda.enable_cudnn_sdp(False)",
    "cuda.enable_mem_efficient_sdp(False); cuda.enable_math_sdp(False)",
    "os.environ['CUBLAS_WORKSPACE_CONFIG'] = ':4096:8'",
]
# Each part runs in a fork, since some settings cannot be taken back.
PROGRAM = """
import json, os, sys, warnings, torch
from torch.backends import cuda, cudnn
from ranktrace._tracer.runtime.determinism import numerics

def older_switches():
    try:
        return [torch.get_float32_matmul_precision(), cuda.matmul.allow_tf32, cudnn.allow_tf32]
    except RuntimeError:
        return None

def state_after(work):
    reader, writer = os.pipe()
    if not os.fork():
        warnings.simplefilter("error")
        work()
        os.write(writer, json.dumps([numerics.read(numerics.SETTINGS), older_switches()]).encode())
        os._exit(0)
    os.close(writer)
    return json.loads(os.read(reader, 1 << 16))

usual = state_after(lambda: None)
for choice in sys.argv[1:]:
    chosen = state_after(lambda: exec(choice, globals()))
    restored = state_after(lambda: numerics.restore(chosen[0]))
    undone = state_after(lambda: (exec(choice, globals()), numerics.restore(usual[0])))
    print(json.dumps([usual, chosen, restored, undone]))
"""


def test_each_choice_is_seen_restored_and_undone_without_a_word():
    done = run(sys.executable, "-c", PROGRAM, *CHOICES, cwd=ROOT)
    assert (done.returncode, done.stderr) == (0, "")
    for choice, line in zip(CHOICES, done.stdout.splitlines(), strict=True):
        usual, chosen, restored, undone = json.loads(line)
        assert chosen[0] != usual[0], choice
        assert restored[0] == chosen[0], choice
        assert chosen[1] in (restored[1], None) or "fp32_precision" in choice, choice
        assert undone == usual, choice
