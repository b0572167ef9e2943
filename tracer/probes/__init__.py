"""One file for each thing that is observed. `runtime/patching.py` explains how a probe is written.

Each file has `install(recorder)`. Files are found by listing this folder, and installed in the
order of their names. A file may also have `adopt(recorder, instance)`, which is shown every live
object when recording begins in a running program.

A file's name is stored in the gap that its failure leaves, so it must not change. A probe records
facts and never judges them, so that tomorrow's rules work on today's traces.
"""
