"""One file for each framework: who replicates or shards what, and which calls are its own.

Each names a `MODULE`, and has `install(recorder, module)`, which runs once the user's program
has imported that module. An adapter is found by being here.
"""
