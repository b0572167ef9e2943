"""Thin wrappers of the private torch APIs that ranktrace uses.

A torch release that changes one of these APIs then breaks this folder only.

tensors.py      storages, version counters and subclasses; reading a tensor without side effects
subclasses.py   the inner tensors of a wrapper subclass
aliases.py      a tensor that does not keep its memory allocated
modules.py      a module's own dictionaries, and torch's wrappers around a module
autograd.py     the engine's state and the nodes of a graph
training.py     data loaders, optimizers, schedulers, mixed precision and CUDA start-up
dynamo.py       keeping our functions out of `torch.compile`
cudnn.py        the state from which cuDNN draws dropout in RNNs
dispatcher.py   operator kernels and dispatch modes
distributed.py  process groups, DDP, DTensor, FSDP and pipelines
runtime_library.py  functions of the CUDA or HIP runtime that torch does not offer in Python
"""
