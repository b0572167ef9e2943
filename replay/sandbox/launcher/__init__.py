"""The program that sets up the sandbox around itself and then executes the replayed command.

It runs under `python -I -S`, so it can use only the standard library.

- main.py is the entry point, and plan.py its input.
- namespaces.py is the overlay method, with view.py, layers.py and network.py.
- landlock.py is the Landlock method, with rulesets.py.
- supervisor.py intercepts signals and connections under both methods, with seccomp.py.
  signals.py, connections.py and processes.py decide which of them are allowed.
- syscalls.py has the system calls that Python does not wrap.
"""
