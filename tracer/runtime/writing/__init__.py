"""Writes a process's files, in such a way that a slow or stalled disk cannot block training.

trace_log.py           the trace: events, readings and notes
disk_thread.py         the thread that makes the trace's writes
source_copies.py       copies of source and configuration files, stored in the trace
tensor_file_writer.py  files of whole tensors: snapshots, `--keep` and the black box
"""
