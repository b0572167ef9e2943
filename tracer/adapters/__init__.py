"""One file for each framework: who replicates or shards what, and which calls are its own.

Each file names a `MODULE`, and has `install(recorder, module)`, which runs once the user's program
has imported that module. Like a probe, an adapter is found by listing this folder, may have
`adopt`, and must keep its file's name.
"""
