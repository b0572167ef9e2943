"""Lists how a replayed rank's software, hardware and variables differ from the recorded rank's."""

from ranktrace._analyzer.trace.rank import Rank
from ranktrace._tracer.format.vocabulary import Kind
from ranktrace._tracer.launch import variables

_UNSET = "unset"
_COMPARED_AS_SETTINGS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "CUBLAS_WORKSPACE_CONFIG")


def environment_changes(recorded: Rank, replayed: Rank) -> list[str]:
    """Return a phrase such as `cuDNN was 9.10.2 and is 9.19.0` for each difference."""
    then, now = _platform_of(recorded), _platform_of(replayed)
    for name in _compared_variables(recorded, replayed):
        then[name] = _variables_of(recorded).get(name, _UNSET)
        now[name] = _variables_of(replayed).get(name, _UNSET)
    changes = []
    for name, value in then.items():
        if name in now and now[name] != value:
            changes.append(f"{name} was {value} and is {now[name]}")
    return changes


def is_in_another_job(recorded: Rank, replayed: Rank | None) -> bool:
    """Whether the replayed rank had another id from Slurm. Few scripts compute with that."""
    then = _variables_of(recorded).get("SLURM_JOB_ID")
    return replayed is not None and then != _variables_of(replayed).get("SLURM_JOB_ID")


def _platform_of(rank: Rank) -> dict[str, object]:
    """Return the libraries' versions, the kind of machine, and torch's first settings."""
    platform: dict[str, object] = dict(rank.versions)
    platform.pop("h5py", None)  # it only writes the trace
    platform |= {"the processor": rank.process.get("machine"), "CUDA": rank.process.get("cuda")}
    # The GPU's name comes in a later event if a batch was loaded before CUDA was initialised.
    for event in rank.of_kind(Kind.SETTINGS):
        for name, value in event.details.items():
            platform.setdefault(name, value)
    return platform


def _compared_variables(recorded: Rank, replayed: Rank) -> list[str]:
    """A replay restores its command's variables, but a job script or a launcher may set others."""
    list_version = recorded.launch.variables_version if recorded.launch else 1
    names = []
    for name in sorted({*_variables_of(recorded), *_variables_of(replayed)}):
        is_known = variables.was_listed(name, list_version)
        if is_known and variables.may_change_bits(name) and name not in _COMPARED_AS_SETTINGS:
            names.append(name)
    return names


def _variables_of(rank: Rank) -> dict[str, str]:
    return dict(rank.process.get("environment", {}))
