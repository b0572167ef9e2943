"""Notes which kernel computes each device's fingerprints, and why if it is the slow one."""

from ranktrace._tracer.fingerprint.fused.choice import decisions
from ranktrace._tracer.format.vocabulary import Note
from ranktrace._tracer.runtime.recorder import Recorder


def install(recorder: Recorder) -> None:
    """Write the choices that `fingerprint.fused` has made, after each step and at the exit."""

    def note_decisions() -> None:
        while decisions:
            device, obstacle = decisions.popleft()
            note = {"kernel": "torch", "reason": obstacle} if obstacle else {"kernel": "triton"}
            recorder.log.note(Note.DEVICE + device, note)

    recorder.hooks.on_step_end.append(note_decisions)
    recorder.hooks.on_exit.append(note_decisions)
