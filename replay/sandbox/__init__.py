"""Runs a replayed command so that it cannot change the user's files, processes or servers.

The command's writes appear to succeed and are thrown away afterwards. There are two methods: an
overlay file system in private namespaces, and Landlock where that is not allowed.

confine.py        the entry point: picks a method and wraps the command
wrapping.py       builds the command line and environment for each method
launcher/         the program that sets up the sandbox and then executes the command
preload/          patches in each Python process that keep writes from failing
remote_ranks.py   ranks that start outside the sandbox, such as on other nodes
environment.py    variables that keep trackers offline and redirect temporary files
foreign_paths.py  files of other owners, which an unprivileged overlay cannot copy
scratch.py        the temporary folder that receives the writes
"""
