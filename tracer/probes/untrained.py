"""Records what happens to the parameters that nothing trains, such as those of a target network.

Their fingerprints cannot show that the program wrote the values they had already, nor that they
share memory with trained ones. A rank that only runs a model, as for rollouts, has no update after
which its weights would be read again, so here they are read if it may have been sent others.

The probe looks ever more rarely, so its cost grows with the logarithm of a run's length.
"""

from typing import NamedTuple

from ranktrace._tracer.fingerprint.readable import PLAIN_TYPES, memory_of
from ranktrace._tracer.format.event_details import UntrainedDetails
from ranktrace._tracer.format.vocabulary import Kind, Phase, Role
from ranktrace._tracer.runtime.models.catalog import TrackedModel
from ranktrace._tracer.runtime.models.declaration import declare_model
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.tensors.fingerprints import FingerprintRows
from ranktrace._tracer.runtime.tensors.named import NamedTensor
from ranktrace._tracer.runtime.tensors.tensor_list import TensorKeys, TensorList
from ranktrace._tracer.torch_private.tensors import times_written

# Each look comes after this many times as many batches and forward passes as the one before. That
# makes about five in the first ten steps, and thirty in a million.
_BACKOFF = 1.5
# Each optimizer applies the same set of gradients again and again, unless experts come and go.
_MAX_NOTED_KEYS = 64

_Key = tuple[str, str]  # a parameter's model and name


def install(recorder: Recorder) -> None:
    """Subscribe to the recorder's hooks. Nothing of torch is wrapped."""
    probe = _UntrainedProbe(recorder)
    recorder.hooks.on_trace_opened.append(probe.reset)
    recorder.hooks.on_read.append(probe.note_trained)
    recorder.hooks.before_batch_or_forward.append(probe.count_call)


class _Version(NamedTuple):
    tensor_id: int
    times_written: int


class _UntrainedProbe:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.reset()

    def reset(self) -> None:
        self._calls = 0
        self._next_look = 2.0
        self._noted_keys: set[TensorKeys] = set()
        self._trained: set[_Key] = set()
        self._versions: dict[_Key, _Version] = {}
        self._known_aliases: set[_Key] = set()
        self._collectives = 0  # before the last look

    def note_trained(
        self, _event: int, role: Role, tensors: TensorList, _fingerprints: list[FingerprintRows]
    ) -> None:
        """Remember to which parameters an optimizer applies a gradient."""
        if role is not Role.APPLIED_GRADIENT or tensors.keys in self._noted_keys:
            return
        if len(self._noted_keys) < _MAX_NOTED_KEYS:
            self._noted_keys.add(tensors.keys)
            self._trained.update((owner, name) for name, owner, _, _ in tensors.keys.entries)

    def count_call(self) -> None:
        self._calls += 1
        recorder = self._recorder
        if self._calls < self._next_look or recorder.innermost():
            return
        self._next_look = self._calls * _BACKOFF
        if recorder.has_started and not recorder.is_muted and not recorder.pauses:
            self._look()

    def _look(self) -> None:
        recorder = self._recorder
        collectives = recorder.counts[Kind.COLLECTIVE, Phase.BEGIN]
        only_runs_models = not recorder.counts[Kind.BACKWARD, Phase.BEGIN]
        may_have_received = only_runs_models and collectives > self._collectives
        self._collectives = collectives
        if not self._trained and not only_runs_models:
            return  # it is not known yet what will be trained
        for model in recorder.catalog.models():
            untrained = self._untrained(model)
            if not untrained:
                continue
            aliases = self._aliases(untrained)
            details = UntrainedDetails(
                written=self._written(untrained, aliases), shared=self._new(model, aliases)
            )
            if may_have_received or details["written"] or details["shared"]:
                declare_model(recorder, model)
                event = recorder.event(Kind.UNTRAINED, model.label, details)
                if may_have_received:
                    recorder.read(event, Role.INSPECTED, untrained)

    def _untrained(self, model: TrackedModel) -> list[NamedTensor]:
        parameters = self._recorder.catalog.parameters(model)
        if any(owner == model.label for owner, _ in self._trained):
            # Not by name, since FSDP's gradients are named after the pieces of its parameters.
            return [named for named in parameters if not named.tensor.requires_grad]
        return list(parameters)

    def _aliases(self, untrained: list[NamedTensor]) -> dict[str, NamedTensor]:
        """Return, by name, the trained parameter whose memory each of these has."""
        trained_by_memory = {}
        for named in self._recorder.catalog.all_parameters():
            is_trained = named.tensor.requires_grad and (named.owner, named.name) in self._trained
            if is_trained and (memory := memory_of(named.tensor)):
                trained_by_memory[memory] = named
        aliases = {}
        for named in untrained:
            if source := trained_by_memory.get(memory_of(named.tensor)):
                aliases[named.name] = source
        return aliases

    def _written(self, untrained: list[NamedTensor], aliases: dict[str, NamedTensor]) -> list[str]:
        written = []
        for named in untrained:
            if type(named.tensor) not in PLAIN_TYPES:
                continue
            key = (named.owner, named.name)
            version = _Version(id(named.tensor), times_written(named.tensor))
            earlier = self._versions.get(key, version)
            self._versions[key] = version
            if named.name in aliases:
                continue  # its counter may count the optimizer's writes
            if earlier.tensor_id == version.tensor_id and earlier != version:
                written.append(named.name)
        return written

    def _new(self, model: TrackedModel, aliases: dict[str, NamedTensor]) -> list[list[str]]:
        """Return those of a model's aliases that have not been recorded yet."""
        shared = []
        for name, source in aliases.items():
            if (model.label, name) not in self._known_aliases:
                self._known_aliases.add((model.label, name))
                shared.append([name, source.owner, source.name])
        return shared
