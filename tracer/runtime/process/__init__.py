"""The Python process in which the recorder is a guest.

facts.py         its host, library versions and rank
libraries.py     the versions of the GPU's libraries that it has loaded
memory.py        the host memory that is free within its cgroups' limits
launch_ranks.py  how many ranks share its `--max-size`
stacks.py        the user's lines on its call stack
signals.py       its signal handlers, which must not run inside the recorder
secrecy.py       its tokens and passwords, which must not reach the trace
"""
