"""Runs a replayed command so that it cannot change the user's files, processes or servers.

The command's writes appear to succeed and are thrown away afterwards. There are three methods: an
overlay file system in private namespaces, read-only mounts there, and Landlock.

confine.py          the entry point: prepares the sandbox and wraps the command
wrapping.py         picks a method, and builds its command line and environment
launcher/           the program that sets up the sandbox and then executes the command
preload/            patches in each Python process that keep writes from failing
remote_ranks.py     ranks that start outside the sandbox, such as on other nodes
srun.py             stands in for Slurm's srun, and confines its tasks
services.py         the local servers that stay within reach
environment.py      variables that keep trackers offline and NCCL off the cluster's network
compiler_caches.py  writable mirrors of the caches of Inductor, Triton and torch extensions
foreign_paths.py    files of other owners, which an unprivileged overlay cannot copy
scratch.py          the temporary folder that receives the writes
"""
