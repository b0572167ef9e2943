"""Makes torch's own `CUDAGraph`, `graph` and `make_graphed_callables` work on a stand-in device.

As on a GPU, a capture computes nothing and leaves rubbish in its results. A replay works on the
same memory, unseen by Python and by version counters, and spoils what the capture had freed.
"""

import contextlib
import inspect

import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_pool = {}  # the memory of all graphs, by address


def install(stand_in):
    def capture_begin(graph, **_options):
        graph.capturing = contextlib.ExitStack()
        graph.capturing.enter_context(stand_in.runtime.capture())
        graph.tape = graph.capturing.enter_context(_Tape())

    def capture_end(graph):
        graph.capturing.close()
        graph.tape.note_freed_memory()

    base = torch.cuda.CUDAGraph.__base__
    base.__new__ = lambda cls, *_args: object.__new__(cls)
    base.__init__ = lambda *_args, **_options: None
    base.capture_begin, base.capture_end = capture_begin, capture_end
    base.replay = lambda graph: graph.tape.run()
    torch._C._host_emptyCache = torch.cuda.synchronize = torch.cuda.Stream = lambda: ()
    torch.cuda.stream = lambda _stream: contextlib.nullcontext()
    torch.cuda.graphs.graph_pool_handle = lambda: (0, 1)


class _Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._operations = []
        self._allocations = []
        self._freed = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        if func.is_view or torch.Tag.inplace_view in func.tags or func.namespace == "profiler":
            return func(*args, **kwargs)
        taped = tree_map_only(torch.Tensor, _same_memory, (args, kwargs))
        before = [each.clone() for each in _tensors(taped)]
        random_state = torch.default_generator.get_state()
        result = func(*args, **kwargs)  # only for the shapes of its results
        torch.default_generator.set_state(random_state)
        if func.namespace == "c10d":
            _wait(result)
        for tensor, values in zip(_tensors(taped), before, strict=True):
            if not torch.allclose(tensor, values, 0, 0, equal_nan=True):
                tensor.copy_(values)
        given = {id(each) for each in _tensors((args, kwargs))}
        if func.namespace == "c10d" or any(id(each) in given for each in _tensors(result)):
            self._operations.append((func, *taped, []))
            return result
        self._operations.append((func, *taped, _tensors(result)))
        return tree_map_only(torch.Tensor, self._allocate, result)

    def _allocate(self, block):
        _spoil(block)
        _pool[block.untyped_storage().data_ptr()] = block
        handed_out = _same_memory(block)
        self._allocations.append((block, StorageWeakRef(handed_out.untyped_storage())))
        return handed_out

    def note_freed_memory(self):
        self._freed = [block for block, storage in self._allocations if storage.expired()]

    def run(self):
        below_the_recorder = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
        with torch.no_grad(), torch._C._DisableTorchDispatch(), torch._C._DisableAutocast():
            for func, args, kwargs, blocks in self._operations:
                if func.namespace == "c10d":
                    _wait(func.redispatch(below_the_recorder, *args, **kwargs))
                    continue
                for block, values in zip(blocks, _tensors(func(*args, **kwargs)), strict=False):
                    block.copy_(values)
            for block in self._freed:
                _spoil(block)


def _same_memory(tensor):
    """With a version counter of its own. It keeps no block of the pool allocated."""
    storage = tensor.untyped_storage()
    if storage.data_ptr() in _pool:
        storage = torch._C._construct_storage_from_data_pointer(
            storage.data_ptr(), tensor.device, storage.nbytes()
        )
    alias = torch.empty(0, dtype=tensor.dtype)
    return alias.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _spoil(block):
    if block.is_floating_point():
        block.fill_(torch.nan)


def _tensors(value):
    return [each for each in tree_leaves(value) if isinstance(each, torch.Tensor)]


def _wait(result):
    work = dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)
    if work is not None:
        inspect.unwrap(dist.Work.wait)(work)
