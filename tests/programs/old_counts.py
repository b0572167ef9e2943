"""A delayed actor, which is recorded with the step count and the model notes of release 0.1.0."""

import os

import torch

from ranktrace._tracer.runtime.attach import the_recorder
from ranktrace._tracer.runtime.steps.first_release_counter import FirstReleaseStepCounter

if "PYTHON_RANKTRACE_AGENT" not in os.environ:  # a replay has to find that out for itself
    recorder = the_recorder()
    recorder.catalog.unwraps_libraries = False
    recorder.counter = FirstReleaseStepCounter(recorder.counter)

torch.manual_seed(0)
critic, actor = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
optimizers = {model: torch.optim.Adam(model.parameters()) for model in (critic, actor)}
for step in range(12):
    for model in [critic, actor, actor] if step % 2 else [critic]:
        optimizers[model].zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        optimizers[model].step()
