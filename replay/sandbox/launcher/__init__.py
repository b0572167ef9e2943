"""The program that sets up the sandbox around itself and then executes the replayed command.

It runs under `python -I -S`, so it can use only the standard library.

- main.py is the entry point, and plan.py its input.
- namespaces.py enters private namespaces, with network.py. In them, view.py and layers.py are the
  overlay method, and read_only.py is the read-only method. mounts.py reads the table of mounts.
- landlock.py is the Landlock method, with rulesets.py.
- supervisor.py intercepts signals and connections under all methods, with seccomp.py.
  signals.py, connections.py and processes.py decide which of them are allowed.
- syscalls.py has the system calls that Python does not wrap.
"""
