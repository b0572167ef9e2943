"""A forward pass, with a name for each fact that the recorder noted about its modes and inputs.

Rules about train and eval mode read these properties.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ranktrace._analyzer.trace.cache import cached
from ranktrace._analyzer.trace.events import Event, ForwardEvent, between
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.training.rng import TORCH_GENERATORS, generators_drawn_in
from ranktrace._tracer.format.event_details import dropout_layers, norm_layers
from ranktrace._tracer.format.vocabulary import Kind, Role


@dataclass(frozen=True, slots=True)
class ForwardPass:
    """One outermost call of an `nn.Module`. `ForwardPass(event)` is cheap, and reads nothing.

    The layer counts include only layers whose result depends on the mode: not dropout with p = 0,
    and not normalisation without running statistics.
    """

    event: ForwardEvent

    @property
    def model(self) -> str:
        """The model's label. It is empty for a module without parameters, such as a loss."""
        return self.event.subject

    @property
    def module_path(self) -> str:
        """The called module's path within its model. It is empty if the whole model is called."""
        return self.event.details["module"]

    @property
    def class_name(self) -> str:
        """The class of the called module."""
        return self.event.details["class"]

    @property
    def grad_enabled(self) -> bool:
        """Whether autograd was on, so that the call was not under `no_grad()`."""
        return self.event.details["grad"]

    @property
    def is_recomputation(self) -> bool:
        """Whether the call ran inside a backward pass, as with activation checkpointing."""
        return self.event.inside(Kind.BACKWARD) is not None

    @property
    def in_train_mode(self) -> bool:
        """The `training` flag of the called module. Its submodules may have another."""
        return self.event.details["training"]

    @property
    def switched_submodules(self) -> Sequence[str]:
        """The paths of the submodules whose `training` flag differs from their parent's."""
        return self.event.details["switched"]

    @property
    def is_wholly_in_eval_mode(self) -> bool:
        """Whether the called module and all of its submodules are in eval mode."""
        details = self.event.details
        return not details["training"] and not details["switched"]

    @property
    def dropout_layers_in_train_mode(self) -> int:
        return dropout_layers(self.event.details).in_train_mode

    @property
    def dropout_layers_in_eval_mode(self) -> int:
        return dropout_layers(self.event.details).in_eval_mode

    @property
    def norm_layers_in_train_mode(self) -> int:
        return norm_layers(self.event.details).in_train_mode

    @property
    def norm_layers_in_eval_mode(self) -> int:
        return norm_layers(self.event.details).in_eval_mode

    @property
    def has_mode_dependent_layers(self) -> bool:
        """Whether the module has dropout or normalisation layers, in either mode."""
        details = self.event.details
        return any(details["dropout"]) or any(details["norm"])

    @property
    def has_layers_in_train_mode(self) -> bool:
        """Whether any dropout or normalisation layer is in train mode."""
        return bool(self.dropout_layers_in_train_mode or self.norm_layers_in_train_mode)

    @property
    def averages_statistics(self) -> bool:
        """Whether a normalisation layer has `momentum=None`, and so keeps a plain average."""
        return bool(self.event.details.get("averaging"))

    @property
    def has_unread_inputs(self) -> bool:
        """Whether the recorder could not read a part of the inputs."""
        return bool(self.event.outcome.get("unread"))

    @property
    def data_hashes(self) -> tuple[int, ...]:
        """Hashes that identify the data that the call was given, or nothing if a part is unread.

        Plain values count only if there are no tensors. Beside tensors they are usually flags,
        which training and evaluation share.
        """
        if self.has_unread_inputs:
            return ()
        return self.event.rollups(Role.INPUT) or self.event.rollups(Role.PLAIN_INPUT)

    @property
    def draws_with_torch(self) -> bool:
        """Whether the call drew from one of torch's global generators, as dropout does."""
        return not generators_drawn_in(self.event).isdisjoint(TORCH_GENERATORS)


@cached
def forward_passes(rank: Rank) -> list[ForwardPass]:
    """Return all forward passes of a rank, in order."""
    return [ForwardPass(event) for event in rank.of_kind(Kind.FORWARD)]


def forward_passes_in(step: Step) -> list[ForwardPass]:
    """Return the forward passes of one step, in order."""
    return [ForwardPass(event) for event in step.of_kind(Kind.FORWARD)]


def last_switch_to_eval(rank: Rank, forward: ForwardPass) -> Event | None:
    """Return the last `eval()` before a forward pass that may have been called on its model."""
    for switch in reversed(between(rank.of_kind(Kind.MODE), before=forward.event.seq)):
        # A model has no label until it is first called.
        if not switch.details["training"] and switch.subject in (forward.model, ""):
            return switch
    return None
