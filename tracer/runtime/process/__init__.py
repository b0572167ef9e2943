"""The Python process in which the recorder is a guest.

facts.py    its host, library versions, rank and free memory
stacks.py   the user's lines on its call stack
signals.py  its signal handlers, which must not run inside the recorder
secrecy.py  its tokens and passwords, which must not reach the trace
"""
