"""Correct loops that call autograd's engine in other ways than by `loss.backward()`.

The first argument names the loop. With `--nan`, a batch of step 3 holds a NaN. With
`--first-release`, the recorder sees as little as release 0.1.0 did.
"""

import hashlib
import os
import sys
import threading

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

STEPS, NAN_STEP = 8, 3

if "--first-release" in sys.argv and "PYTHON_RANKTRACE_AGENT" not in os.environ:
    from ranktrace._tracer.runtime.attach import the_recorder

    the_recorder().catalog.unwraps_libraries = the_recorder().sees_direct_backward = False


def run_engine(output, gradient):
    torch.autograd.Variable._execution_engine.run_backward(  # calls the engine
        tensors=(output,),
        grad_tensors=(gradient,),
        keep_graph=False,
        create_graph=False,
        inputs=(),
        allow_unreachable=True,
        accumulate_grad=True,
    )


def plain(batch):
    model(batch).square().mean().backward()


def direct(batch):
    for part in batch.chunk(2):
        loss = model(part).square().mean() / 2
        run_engine(loss, torch.ones_like(loss))


def freed_output(batch):
    """As a pipeline stage does, once it has sent its output on."""
    output = model(batch).clone()
    gradient = 2 * output.detach() / output.numel()
    output.data = torch.full((1,), torch.nan)  # stands for uninitialised memory
    run_engine(output, gradient)


def on_a_thread(batch):
    loss = model(batch).square().mean()
    thread = threading.Thread(target=run_engine, args=(loss, torch.ones_like(loss)))
    thread.start()
    thread.join()


def two_threads(batch):
    """Each pass waits in a hook until the other is running too."""
    both = threading.Barrier(2)

    def meet(_gradient):
        both.wait()

    threads = []
    for layer, part in ((model[0], batch), (model[3], batch.repeat(1, 3)[:, :16])):
        loss = layer(part).square().mean()
        loss.register_hook(meet)
        threads.append(threading.Thread(target=run_engine, args=(loss, torch.ones_like(loss))))
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def assigned(batch):
    parameters = list(model.parameters())
    gradients = torch.autograd.grad(model(batch).square().mean(), parameters)  # calls grad
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient


def penalty(batch):
    batch.requires_grad_()
    scores = checkpoint(model, batch, use_reentrant=False)
    (slopes,) = torch.autograd.grad(scores.sum(), batch, create_graph=True)
    (scores.square().mean() + (slopes.norm(dim=1) - 1).square().mean()).backward()


def maml(batch):
    for task in batch.chunk(2):
        support, query = task.chunk(2)
        weights = dict(model.named_parameters())
        for _ in range(2):
            loss = torch.func.functional_call(model, weights, support).square().mean()
            gradients = torch.autograd.grad(loss, list(weights.values()), create_graph=True)
            for name, gradient in zip(weights, gradients, strict=True):
                weights[name] = weights[name] - 0.1 * gradient
        (torch.func.functional_call(model, weights, query).square().mean() / 2).backward()


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 2))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
compute_gradients = globals()[sys.argv[1]]
for step in range(STEPS):
    batch = torch.randn(16, 6)
    if step == NAN_STEP and "--nan" in sys.argv:
        batch[0, 0] = torch.nan
    optimizer.zero_grad()
    compute_gradients(batch)
    optimizer.step()
weights = repr([parameter.tolist() for parameter in model.parameters()])
print("evidence:", hashlib.sha256(weights.encode()).hexdigest())
