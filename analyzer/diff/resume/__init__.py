"""Compares a run with the one that continues it from a checkpoint.

resume_point    finds out whether one run resumes the other, and from which step
restored_state  checks what was restored: weights, optimizer, scheduler, scaler, generators, data
"""
