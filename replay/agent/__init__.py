"""The part of a replay that runs inside each training process.

It may import only the standard library, numpy, torch and the recorder.

- `boot.py`           What the injected recorder runs to start the agent.
- `stop_early.py`     Another agent, which only halts a job after its first steps.
- `controller.py`     Leads a rank to the snapshot, through the replayed step, and to a halt.
- `fast_forward.py`   Gets to the snapshot without training, with `dry_steps.py` (which uses
                      `fake_output.py`, `hook_results.py` and `megatron_steps.py`) and
                      `data_position.py`.
- `restore.py`        Puts the snapshot's state into the program; `snapshot.py` reads the file.
- `rl_state.py`       Does that for environments and replay buffers.
- `checkpoint.py`     Does it from one of the job's own checkpoints.
- `zero_parameters.py`  Then renews the parameters of ZeRO stage 3 from their masters.
- `weights_before_nan.py`  Gives the step the weights from which the recorded NaN came.
- `determinism.py`    Repeats the recorded seeds and torch settings.
- `fake_peers.py`     Stands in for the other ranks when one rank runs alone.
- `step_watcher.py`   Installs the op watchers for the replayed step; `debugger.py` is `--pdb`.
- `native_calls.py`   Tells those of Triton's launches and of custom autograd Functions.
- `opened_files.py`   Lists the files that the script opens, in every replay.
- `inputs.py`         Lists all else that it reads from outside, in a test for corruption.
"""
