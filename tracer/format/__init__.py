"""The trace format: the only code that knows HDF5. docs/format.md is its reference.

The recorder and the analyzer both build on this package, so it never imports torch. h5py is
imported at its first use, so that a training script can still configure it beforehand.

What a trace holds
    schema, vocabulary   its tables; the kinds of event, roles of tensors and names of notes
    event_details        the details and the outcome of each kind of event, as TypedDicts
    fingerprint, hashing a tensor's fingerprint, and the hash in it
    tensor, dtypes       one recorded tensor; torch's dtypes in NumPy
    locations            lines of source in a stack
    launch, settings     one `trace record` command, and its options
    step_boundaries      what counts as a step, for both the recorder and the analyzer

Files
    run_folder           the folder of a run, and which process gets which file in it
    tensor_files         whole tensors: kept ones, snapshots and the black box
    shared_files         the files in which snapshots store their large tensors only once
    capsule_file         the file of a capsule
    writing/, reading/   append to a process's trace; read it back
    maintenance/         rewrite a trace outside training: compact, shrink, join or copy it

Support
    hdf5/                lays out and reads HDF5 files, with as little of libhdf5 as possible
    secrets/             keeps tokens and passwords out of traces
    filesystem/          locks, permissions, and caution with links
    errors               the exceptions that become one line for the user
    reference            generates the reference of events in docs/format.md
"""
