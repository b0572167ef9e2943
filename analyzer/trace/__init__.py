"""The model of a recorded run, on which everything else in the analyzer builds.

`opening.open_run` gives a `Run`. A run has ranks, a rank has steps and events, and an event has
readings of tensors.

Opening a run
    opening, listing      find a run's folder and open it; describe the runs in a folder
    attempts              which ranks trained together, in a job that was restarted
    mixed_runs            notices files that belong to another run
    resource_limits       caps the time and memory that reading may cost

The model
    run, rank             the ranks of one attempt, and how it ended; one process
    events                calls with their details, callees and tensors
    updates               what each call of an optimizer came to
    steps                 divides events into steps, with the help of the next three
    event_lookup          finds events by kind and order, before there are steps
    skipped_steps         backward passes whose gradients were discarded
    training_segments     where a new model with a new optimizer starts to train
    cuda_graphs           what a CUDA graph hides of the calls that it replays
    stored, kept_tensors  what a trace holds besides fingerprints; its whole tensors
    sites                 the lines of source that a finding points at
    tensor_names          the names by which users refer to tensors
    wrapper_names         allows for the names that release 0.1.0 gave to wrapped models

Reading less
    index/                a rank's steps, readings and collectives as NumPy columns
    lazy_steps, lazy_list read a step's events only when they are asked for
    cache                 caches a function of a run or a rank

output_file writes a command's output file in one piece.
"""
