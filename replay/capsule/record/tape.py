"""Watches the ops of one rank's step inside training, and puts them on a capsule's tape."""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from ranktrace._replay.capsule.index import MARK_ROLES, CapsuleOrigin, TapedException
from ranktrace._replay.capsule.record.builder import CapsuleBuilder
from ranktrace._replay.capsule.record.mirror import is_plain_tensor
from ranktrace._replay.capsule.record.op_capture import OpCapture
from ranktrace._replay.capsule.settings import current_op_settings
from ranktrace._replay.capsule.torch_private import COMPILED_GRAPH_CLASS, COMPILED_GRAPH_MODULE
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

# These results repeat others, or are many, so they are marked only if they hold NaN or Inf.
_MARKED_ONLY_IF_NON_FINITE = (Role.APPLIED_GRADIENT, Role.UPDATED_BUFFER)
# Data that is read in these roles is labelled on the tape, as in "weight head.bias".
_LABELLED_ROLES = {Role.WEIGHT: "weight", Role.BUFFER: "buffer", Role.BATCH: "batch"}
_MAX_MESSAGE_LENGTH = 2000


class Tape:
    """An `OpWatcher`. Make it as the step begins, and `save` it once at the end."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._builder: CapsuleBuilder | None = CapsuleBuilder()  # None once saved or given up
        self._why_no_builder = "it was saved already"
        self._running: dict[int, OpCapture] = {}  # by thread
        self._raising_entry: int | None = None  # that of the last op, if it raised
        self._has_lost_device = False
        self._lock = threading.RLock()
        recorder.hooks.on_read.append(self._note_reading)
        recorder.hooks.on_exception.insert(0, self._note_exception)  # before whoever saves the tape
        when_imported(COMPILED_GRAPH_MODULE, self._count_compiled_calls)

    def before(self, call: OpCall) -> None:
        is_bookkeeping = getattr(call.func, "namespace", "") in BOOKKEEPING_NAMESPACES
        if self._builder is None or self._has_lost_device or is_bookkeeping:
            return
        settings = current_op_settings()
        thread = threading.get_ident()
        with self._taping():
            # An op that never returned has raised, and the script has caught that.
            if unfinished := self._running.pop(thread, None):
                self._raising_entry = unfinished.fail()
            self._running[thread] = OpCapture(self._builder, call, settings)
            self._raising_entry = None

    def after(self, call: OpCall, result: Any) -> None:
        thread = threading.get_ident()
        capture = self._running.get(thread)
        if capture is not None and capture.call is call:
            with self._taping():
                capture.finish(result)
                del self._running[thread]

    def save(self, path: Path, origin: CapsuleOrigin) -> None:
        """Write the capsule. Raise RuntimeError if taping had to be given up."""
        builder = self._builder
        if builder is None:
            raise RuntimeError(self._why_no_builder)
        with self._taping():
            self._fail_unfinished()
            self._builder = None
            builder.write(path, origin)

    @contextlib.contextmanager
    def _taping(self) -> Iterator[None]:
        """Guard work on the tape. After a failure of ours it would have a hole, and is given up."""
        with self._lock, operators_unobserved():
            try:
                yield
            except torch.AcceleratorError:
                # Each op is waited for, so the last one is to blame. The device is lost now.
                self._has_lost_device = True
                self._fail_unfinished()
            except Exception as error:
                self._builder = None
                self._why_no_builder = f"{type(error).__name__}: {error}"
                self._running.clear()
                raise

    def _fail_unfinished(self) -> None:
        while self._running:
            _, capture = self._running.popitem()
            self._raising_entry = capture.fail()

    def _note_reading(self, _event: int, role: Role, tensors: TensorList, _rows: Any) -> None:
        """Mark the step's results, and label its inputs, as the recorder reads them."""
        builder = self._builder
        if builder is None or (role not in MARK_ROLES and role not in _LABELLED_ROLES):
            return
        if may_overflow(self._recorder, role):
            return
        with self._taping():
            for named in tensors:
                if role in MARK_ROLES:
                    builder.add_mark(
                        MARK_ROLES[role],
                        "" if role == Role.LOSS else named.name,
                        named.tensor,
                        only_if_non_finite=role in _MARKED_ONLY_IF_NON_FINITE,
                    )
                elif is_plain_tensor(named.tensor):
                    builder.label(named.tensor, f"{_LABELLED_ROLES[role]} {named.name}")

    def _note_exception(self, error: BaseException) -> None:
        builder = self._builder
        if builder is None:
            return
        with self._taping():
            self._fail_unfinished()
            site = builder.site_number("", "", traceback_stack(error.__traceback__))
            message = secrets().hide(str(error))[:_MAX_MESSAGE_LENGTH]
            name = type(error).__name__
            builder.exception = TapedException(name, message, site, by=self._raising_entry)

    def _count_compiled_calls(self, module: ModuleType) -> None:
        """Count the calls of Inductor's kernels, which bypass the dispatcher and so the tape."""

        def count(*_args: Any, **_kwargs: Any) -> Observation:
            if self._builder is not None:
                self._builder.compiled_calls += 1
            yield from ()

        intercept(self._recorder, getattr(module, COMPILED_GRAPH_CLASS), "__call__", count)
