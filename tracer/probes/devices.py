"""Notes which kernel computes each device's fingerprints, and reads less if it is the slow one."""

from ranktrace._tracer.fingerprint.fused.choice import decisions
from ranktrace._tracer.format.vocabulary import Note
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.steps import read_schedule


def install(recorder: Recorder) -> None:
    """Act on the choices that `fingerprint.fused` has made, after each step and at the exit."""
    # Why each device has no kernel, or "" if it has. A choice outlasts the trace that made it.
    obstacles: dict[str, str] = {}

    def note_decisions() -> None:
        while decisions:
            device, obstacle = decisions.popleft()
            obstacles[device] = obstacle
        for device, obstacle in obstacles.items():
            if recorder.is_first_time((Note.DEVICE, device, obstacle)):
                _note_decision(recorder, device, obstacle)

    def at_step_boundary() -> None:
        note_decisions()
        recorder.schedule.enter_step()

    recorder.hooks.on_step_end.append(at_step_boundary)
    recorder.hooks.on_exit.append(note_decisions)


def _note_decision(recorder: Recorder, device: str, obstacle: str) -> None:
    if not obstacle:
        recorder.log.note(Note.DEVICE + device, {"kernel": "triton"})
        return
    recorder.log.note(Note.DEVICE + device, {"kernel": "torch", "reason": obstacle})
    if not recorder.schedule.obstacle:
        recorder.schedule.obstacle = f"{device} has no fingerprint kernel: {obstacle}"
        recorder.advise(
            f"{recorder.schedule.obstacle}. To keep training fast, weights and gradients are read "
            f"only in {read_schedule.DESCRIPTION}. See `trace doctor`."
        )
