"""Puts one rank's step on a tape. It runs inside training, and only reads."""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path, PurePath
from types import ModuleType
from typing import Any

import torch

from ranktrace._replay.capsule.index import MARK_ROLES, Uncaught
from ranktrace._replay.capsule.record.builder import Draft
from ranktrace._replay.capsule.record.mirror import is_plain
from ranktrace._replay.capsule.record.op_capture import OpCapture
from ranktrace._replay.capsule.settings import current_settings
from ranktrace._replay.capsule.torch_private import COMPILED_GRAPH
from ranktrace._tracer.format.vocabulary import Role
from ranktrace._tracer.launch.startup.import_hooks import when_imported
from ranktrace._tracer.runtime.levels.op_calls import BOOKKEEPING_NAMESPACES, OpCall
from ranktrace._tracer.runtime.models.weights import may_overflow
from ranktrace._tracer.runtime.patching import Observation, intercept
from ranktrace._tracer.runtime.process.secrecy import secrets
from ranktrace._tracer.runtime.process.stacks import traceback_stack
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.tensors.tensor_list import TensorList
from ranktrace._tracer.torch_private.tensors import operators_unobserved

_ONLY_IF_SPOILT = (Role.APPLIED_GRADIENT, Role.UPDATED_BUFFER)
_NAMED = {Role.WEIGHT: "weight", Role.BUFFER: "buffer", Role.BATCH: "batch"}
_LONGEST_MESSAGE = 2000


class Tape:
    """An `OpWatcher`. Make it as the step begins, and `save` it once."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._draft: Draft | None = Draft()
        self._failure = "it was saved already"
        self._running: dict[int, OpCapture] = {}  # by thread
        self._raised: int | None = None  # the entry of the last op, if that raised
        self._has_lost_device = False
        self._lock = threading.RLock()
        recorder.on_read.append(self._note_reading)
        recorder.on_exception.insert(0, self._note_exception)  # before whoever saves
        when_imported(COMPILED_GRAPH[0], self._count_compiled_calls)

    def before(self, call: OpCall) -> None:
        is_bookkeeping = getattr(call.func, "namespace", "") in BOOKKEEPING_NAMESPACES
        if self._draft is None or self._has_lost_device or is_bookkeeping:
            return
        settings, thread = current_settings(), threading.get_ident()
        with self._taping():
            if unfinished := self._running.pop(thread, None):
                self._raised = unfinished.fail()
            self._running[thread] = OpCapture(self._draft, call, settings)
            self._raised = None

    def after(self, call: OpCall, result: Any) -> None:
        take = self._running.get(threading.get_ident())
        if take is not None and take.call is call:
            with self._taping():
                take.finish(result)
                del self._running[threading.get_ident()]

    def save(self, path: Path, facts: dict[str, Any]) -> None:
        """`facts` has `step` and `rank`, and may have `run`, `command` and `cwd`."""
        if self._draft is None:
            raise RuntimeError(self._failure)
        with self._taping():
            self._fail_unfinished()
            draft, self._draft = self._draft, None
            draft.write(path, facts, PurePath(facts.get("cwd") or os.getcwd()))

    @contextlib.contextmanager
    def _taping(self) -> Iterator[None]:
        """After a failure of ours the tape is given up, since it would have a hole."""
        with self._lock, operators_unobserved():
            try:
                yield
            except torch.AcceleratorError:
                # Each op is waited for, so the last one is to blame. The device is lost now.
                self._has_lost_device = True
                self._fail_unfinished()
            except Exception as error:
                self._draft, self._failure = None, f"{type(error).__name__}: {error}"
                self._running.clear()
                raise

    def _fail_unfinished(self) -> None:
        while self._running:
            self._raised = self._running.popitem()[1].fail()

    def _note_reading(self, _event: int, role: Role, found: TensorList, _samples: Any) -> None:
        is_noted = (role in MARK_ROLES or role in _NAMED) and not may_overflow(self._recorder, role)
        if (draft := self._draft) is None or not is_noted:
            return
        with self._taping():
            for name, tensor, *_ in found:
                if role in MARK_ROLES:
                    name = "" if role == Role.LOSS else name
                    draft.mark(MARK_ROLES[role], name, tensor, if_spoilt=role in _ONLY_IF_SPOILT)
                elif is_plain(tensor):
                    draft.name(tensor, f"{_NAMED[role]} {name}")

    def _note_exception(self, error: BaseException) -> None:
        if (draft := self._draft) is None:
            return
        with self._taping():
            self._fail_unfinished()
            site = draft.sites.number(("", "", traceback_stack(error.__traceback__)))
            message = secrets().hide(str(error))[:_LONGEST_MESSAGE]
            draft.exception = Uncaught(type(error).__name__, message, site, self._raised)

    def _count_compiled_calls(self, module: ModuleType) -> None:
        """Inductor's kernels pass by the dispatcher, so the tape cannot see them otherwise."""

        def count(*_args: Any, **_kwargs: Any) -> Observation:
            if self._draft is not None:
                self._draft.compiled_calls += 1
            yield from ()

        intercept(self._recorder, getattr(module, COMPILED_GRAPH[1]), "__call__", count)
