"""The recorder, which runs inside the user's training process.

Start with `recorder.py` and `patching.py`. A probe wraps a function of torch and tells the
`Recorder` what happened; the recorder fingerprints the tensors and writes the trace.

recorder.py     `Recorder`: events, spans and readings, behind a guard that never fails training
hooks.py        the moments at which the recorder calls probes and replays back
spans.py        a call in progress, and the state of each thread
engine_calls.py the call for which each of autograd's own threads works
patching.py     puts probes around functions
identity.py     labels and weak maps for the user's objects
attach.py       installs the probes and adapters, and starts recording
in_process.py   `ranktrace.record()`
annotations.py  `ranktrace.log()`, `mark_step()`, `pause()` and `declare_replicas()`
framework_state.py  what adapters add to snapshots
last_events.py  the exception and the exit that end a trace

tensors/        names, shards, fingerprints and host copies of tensors
models/         which modules form a model, its tensors' names, and its train and eval flags
batches/        the contents of a batch or of a forward pass's arguments
samples/        single samples, as a model gets them and as their dataset stores them
steps/          optimizer steps, autograd graphs, and the live count of steps
collectives/    a device's progress with collectives, and their stored results
graphs/         the calls inside CUDA graphs, which are recorded at each replay
determinism/    random number generators, and torch's numeric settings
checkpoints/    the tensors in what is saved, and what optimizers hold at a save and a resume
snapshots/      the state from which a replay resumes
black_box/      the weights from which the first NaN came
levels/         the recording levels `module` and `op`
writing/        the trace and the tensor files on disk
process/        the host process: facts, call stacks, signal handlers and secrets
"""
