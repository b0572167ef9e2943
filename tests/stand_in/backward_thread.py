"""Runs backward passes on one lasting thread, as autograd does for a GPU's nodes."""

import _thread
import os
import queue
import threading
from concurrent.futures import Future

import torch

_C = torch._C


def run_backward_on_a_thread(patch, runtime=None):
    """The thread inherits what torch hands on to its own, and nothing of Python's.

    With a stand-in's `runtime`, it also takes over the caller's stream.
    """
    holder, name = torch.autograd.Variable, "_execution_engine"
    # The recorder's proxy stays outside, since on a GPU it runs on the caller's thread.
    while hasattr(getattr(holder, name), "inner"):
        holder, name = getattr(holder, name), "inner"
    patch(holder, name, _ThreadedEngine(getattr(holder, name), runtime))


class _ThreadedEngine(_C._ImperativeEngine):
    def __init__(self, engine, runtime):
        self._engine = engine
        self._runtime = runtime
        self._process = None

    def run_backward(self, *args, **kwargs):
        if self._process != os.getpid():  # a forked child has no threads
            self._process, self._tasks = os.getpid(), queue.SimpleQueue()
            self._thread = _thread.start_new_thread(self._serve, ())
        if threading.get_ident() == self._thread:  # a reentrant pass
            return self._engine.run_backward(*args, **kwargs)
        done = Future()
        self._tasks.put((done, _InheritedState(self._runtime), args, kwargs))
        return done.result()

    def _serve(self):
        while True:
            self._run(*self._tasks.get())

    def _run(self, done, state, args, kwargs):
        try:
            done.set_result(state.call(self._engine.run_backward, args, kwargs))
        except BaseException as error:
            done.set_exception(error)


class _InheritedState:
    """The part of torch's `ThreadLocalState` that Python can copy."""

    def __init__(self, runtime):
        self._runtime = runtime
        self._stream = runtime and runtime.stream
        self._autocast = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
        self._threads = torch.get_num_threads()
        self._dispatch_modes = [
            _C._get_dispatch_stack_at(depth) for depth in range(_C._len_torch_dispatch_stack())
        ]
        self._function_modes = [
            _C._get_function_stack_at(depth) for depth in range(_C._len_torch_function_stack())
        ]

    def call(self, work, args, kwargs):
        if self._runtime:
            self._runtime.set_stream(self._stream)
        torch.set_num_threads(self._threads)
        torch.set_autocast_enabled("cpu", self._autocast[0])
        torch.set_autocast_dtype("cpu", self._autocast[1])
        for mode in self._dispatch_modes:
            _C._push_on_torch_dispatch_stack(mode)
        for mode in self._function_modes:
            _C._push_on_torch_function_stack(mode)
        try:
            return work(*args, **kwargs)
        finally:
            for _ in self._function_modes:
                _C._pop_torch_function_stack()
            for mode in reversed(self._dispatch_modes):
                _C._pop_torch_dispatch_stack(getattr(mode, "_mode_key", None))


# Autograd's own thread has no Python frames, so these must not pass for the user's.
for _function in (_ThreadedEngine._serve, _ThreadedEngine._run, _InheritedState.call):
    _function.__code__ = _function.__code__.replace(co_filename="<autograd's thread>")
