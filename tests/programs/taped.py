"""Tapes the second step of many small programs, each into NAME.h5, and runs each untaped too.

`bits.json` has the hash of each program's weights, taped and untaped. A comment `# NAME` marks
the line that a test expects to be named.
"""

import contextlib
import hashlib
import json
import os
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import ranktrace
from ranktrace._replay.capsule import allowed_ops
from ranktrace._replay.capsule.index import CapsuleOrigin
from ranktrace._replay.capsule.record import op_capture
from ranktrace._replay.capsule.record.tape import Tape
from ranktrace._tracer.runtime.attach import the_recorder

SCENARIOS = {}


def scenario(build):
    """`build` returns a model and a function that takes one step."""
    SCENARIOS[build.__name__] = build
    return build


def training(model, loss_of, optimizer=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=1e-3)

    def step():
        optimizer.zero_grad()
        loss_of().backward()
        optimizer.step()

    return model, step


def perceptron():
    return nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Dropout(0.2), nn.Linear(32, 4))


def regression(model, **options):
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    return training(model, lambda: model(torch.randn(16, 8)).square().mean(), optimizer)


def tiny_gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(
        GPT2Config(vocab_size=96, n_positions=16, n_embd=32, n_layer=2, n_head=2)
    )


def language_loss(model):
    tokens = torch.randint(96, (4, 16))
    mask = (torch.arange(16) < torch.tensor([[16], [9], [3], [12]])).long()
    return model(tokens, attention_mask=mask, labels=tokens).loss


@scenario
def gpt2():
    model = tiny_gpt2()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, foreach=True)

    def step():
        optimizer.zero_grad()
        language_loss(model).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()

    return model, step


@scenario
def gpt2_in_bfloat16():
    model, scaler = tiny_gpt2(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = language_loss(model)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    return model, step


@scenario
def batchnorm():
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    layers += [nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, 5))
    model.to(memory_format=torch.channels_last)

    def loss():
        return F.cross_entropy(model(torch.randn(6, 3, 12, 12)), torch.randint(5, (6,)))

    return training(model, loss)


@scenario
def fused():
    return regression(perceptron(), fused=True)


@scenario
def checkpointing():
    model = nn.Sequential(perceptron(), nn.Linear(4, 8), perceptron())

    def loss():
        hidden = model[1](checkpoint(model[0], torch.randn(16, 8), use_reentrant=False))
        return checkpoint(model[2], hidden, use_reentrant=True).square().mean()

    return training(model, loss)


@scenario
def lstm():
    model = nn.ModuleList([nn.LSTM(6, 12, 2, dropout=0.1), nn.GRU(12, 4)])
    return training(model, lambda: model[1](model[0](torch.randn(5, 3, 6))[0])[0].abs().mean())


@scenario
def aliasing():
    model, generator = perceptron(), torch.Generator().manual_seed(3)
    array = np.ones(1 + 16 * 8, np.float32)[1:].reshape(16, 8)  # not aligned as torch's are
    shared = torch.from_numpy(array)

    def loss():
        first = model(shared).sum()
        array[3] += 1.5
        noise = torch.empty(16, 8).normal_(generator=generator)
        noise.numpy()[::2] *= 2
        noise[:, :4].t().mul_(shared.mean().item())
        torch.mv(shared, noise[0], out=(product := torch.empty(0)))
        model[0].bias.data = (
            model[0].bias.data.view(torch.int32).bitwise_and(-4).view(torch.float32)
        )
        padded = torch.empty(20, 8)
        padded[:16] = noise + shared + product[:, None]
        return (
            first.detach() + model(padded[:16]).masked_fill(noise[:, :4] > 2, -np.inf).exp().mean()
        )

    return training(model, loss)


@scenario
def misaligned():
    """As the weights are that safetensors maps from a file."""
    model = perceptron()
    for weight in model.parameters():
        mapped = torch.frombuffer(bytearray(weight.nbytes + 3), dtype=weight.dtype, offset=3)
        weight.data = mapped.view(weight.shape).copy_(weight.data)
    return regression(model)


@scenario
def validation():
    model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def loss():
        with torch.inference_mode():
            model.eval()(torch.randn(2, 5, 8)).transpose(0, 1).reshape(-1).double().softmax(0)
        return model.train()(torch.randn(2, 5, 8))[:, 0, 0].sum()

    return training(model, loss)


@scenario
def foreign_ops():
    @torch.library.custom_op("taped::halve", mutates_args=())
    def halve(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(x.numpy() / 2)

    model = nn.Sequential(nn.Embedding(10, 8, sparse=True), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def loss():
        return (model(torch.randint(10, (4,))) - halve(torch.randn(4, 1))).square().mean()

    return training(model, loss, optimizer)


@scenario
def dataset_in_memory():
    model, dataset = perceptron(), torch.randn(100_000, 8)

    def loss():
        rows = torch.cat([dataset[torch.randint(100_000, (8,))], dataset[70_000:70_008]])
        return model(rows).square().mean()

    return training(model, loss)


@scenario
def compiled():
    model = perceptron()
    return model, regression(torch.compile(model))[1]


@scenario
def compiled_without_fusing():
    model = perceptron()
    return model, regression(torch.compile(model, backend="aot_eager"))[1]


@scenario
def cancelling():
    model = perceptron()

    def loss():
        hidden = model(torch.randn(64, 8))
        shifted = hidden + 300
        variance = shifted.square().mean(0) - shifted.mean(0).square()  # variance
        small = model(torch.randn(64, 8)) * 1e-5
        growth = (torch.exp(small) - 1) * 1e5  # growth
        careful = torch.expm1(small) * 1e5 + hidden.var(0)
        return variance.sum() + growth.square().mean() + careful.square().mean()

    return training(model, loss)


@scenario
def saturating():
    model = perceptron()

    def loss():
        logits = model(torch.randn(64, 8)).detach() * 10 + 8 + model[3].bias
        harmless = (
            F.gelu(logits - 11).mean() + logits.tanh().mean() + (logits * 40).softmax(1)[0, 0]
        )
        rest = 1 - torch.sigmoid(logits.clamp(max=15))  # complement
        return harmless - torch.log(rest).mean()

    return training(model, loss)


@scenario
def underflowing():
    model = perceptron()

    def loss():
        hidden = model(torch.randn(64, 8)) * 3e-8
        return (hidden.half().float() * 1e7).square().mean()  # underflow

    return training(model, loss)


@scenario
def not_a_number():
    model, offsets = perceptron(), iter([100.0, 0.0])

    def loss():
        hidden = model(torch.randn(16, 8))
        weights = hidden.masked_fill(torch.eye(16, 4, dtype=torch.bool), -torch.inf).softmax(1)
        return (weights * torch.log(hidden + next(offsets))).mean()  # logarithm

    return training(model, loss)


@scenario
def overflowing_under_a_scaler():
    model, scaler = perceptron(), torch.amp.GradScaler("cpu", init_scale=2.0**30)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = model(torch.randn(16, 8)).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    return model, step


@scenario
def crashing():
    model, labels = perceptron(), iter([3, 4])

    def loss():
        with contextlib.suppress(RuntimeError):
            torch.ones(2, 3) @ torch.ones(2, 3)
        target = torch.full((16,), next(labels))
        return F.cross_entropy(model(torch.randn(16, 8)), target)  # label

    return training(model, loss)


@scenario
def as_if_on_a_gpu():
    """Uses the ops that CUDA would. `play` has them taped as they would be there."""
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(6), nn.Linear(8, 1))

    def loss():
        hidden = torch.native_dropout(model[1](model[0](torch.randn(4, 6, 8))), 0.25, True)[0]
        heads = hidden[:, None]
        return model[2](F.scaled_dot_product_attention(heads, heads, heads)).square().mean()

    return training(model, loss)


@contextlib.contextmanager
def pretending_a_gpu():
    attention = "_scaled_dot_product_flash_attention_for_cpu"
    with (
        mock.patch.object(op_capture.OpCapture, "_device", return_value=torch.device("cuda")),
        mock.patch.object(op_capture.OpCapture, "_read_generator", side_effect=torch.get_rng_state),
        mock.patch.object(allowed_ops, "ACCELERATOR_ONLY", {attention, f"{attention}_backward"}),
    ):
        yield


@scenario
def unusual_settings():
    model = nn.Sequential(nn.Conv1d(4, 4, 3), nn.LayerNorm(20_000))

    def loss():
        torch.set_num_threads(2)
        torch.set_flush_denormal(True)
        torch.set_default_dtype(torch.float64)
        with torch.backends.mkldnn.flags(enabled=False):
            total = model(torch.randn(2, 4, 20_002, dtype=torch.float32)).exp().sum()
        total = total * torch.arange(3).sqrt()[2] + torch.full((), 1e-30).float() * 1e-10
        torch.set_default_dtype(torch.float32)
        torch.set_flush_denormal(False)
        torch.set_num_threads(1)
        return total

    return training(model, loss)


@scenario
def ddp():
    model = perceptron()
    return model, regression(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1e-4))[1]


@scenario
def not_awaited():
    """Rank 1 joins late, so on rank 0 the sum is read before the collective has written it."""
    model = perceptron()

    def loss():
        total = torch.ones(4)
        if dist.get_rank():
            dist.recv(torch.zeros(1), 0)
        work = dist.all_reduce(total, async_op=True)
        early = total * 2
        if not dist.get_rank():
            dist.send(torch.zeros(1), 1)
        work.wait()
        return (model(torch.randn(16, 8)) * (total + early * 0)).square().mean()

    return training(model, loss)


def spoilt_in_backward(model):
    """In the second step, and on rank 1 alone."""
    factors = iter([1.0, 1.0 - dist.get_rank()])

    def loss():
        return (model(torch.randn(16, 8)).square() * next(factors)).sqrt().mean()  # root

    return training(model, loss)


@scenario
def spoilt_ddp():
    return spoilt_in_backward(nn.parallel.DistributedDataParallel(perceptron()))


@scenario
def spoilt_fsdp2():
    from torch.distributed.fsdp import fully_shard

    return spoilt_in_backward(fully_shard(perceptron()))


@scenario
def ddp_bucket_views():
    model = perceptron()
    wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    return model, regression(wrapped)[1]


@scenario
def fsdp2():
    from torch.distributed.fsdp import fully_shard

    model = perceptron()
    for module in (model[0], model):
        fully_shard(module)
    return regression(model)


def play(name, rank, recorder=None):
    """Return the hash of the weights after two steps."""
    torch.manual_seed(rank)
    model, step = SCENARIOS[name]()
    step()
    tape = recorder and Tape(recorder)
    if tape:
        recorder.hooks.op_watchers.append(tape)
    try:
        with pretending_a_gpu() if name == "as_if_on_a_gpu" else contextlib.nullcontext():
            step()
    except IndexError as error:
        for task in recorder.hooks.on_exception if tape else ():
            task(error)
    if tape:
        recorder.hooks.op_watchers.remove(tape)
        tape.save(Path(f"{name}{rank or ''}.h5"), CapsuleOrigin(step=1, rank=rank, run=name))
    tensors = [getattr(each, "_local_tensor", each) for each in model.state_dict().values()]
    return hashlib.sha256(b"".join(each.numpy().tobytes() for each in tensors)).hexdigest()


def main(names):
    rank = int(os.environ.get("RANK", 0))
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    bits = {name: [play(name, rank)] for name in names}
    with ranktrace.record("run", level="op", force=True):
        for name in names:
            bits[name].append(play(name, rank, the_recorder()))
    Path(f"bits{rank or ''}.json").write_text(json.dumps(bits))
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1:])
