"""Patches that run at the start of each sandboxed Python process, so that its writes do not fail.

They protect nothing: the kernel does that. They use only the standard library.

- renames.py completes the renames that the kernel refuses.
- Where no overlay takes the writes, redirect.py sends Python's file functions to the copy-on-write
  tree of shadow.py. libraries.py does so for native libraries, and sources.py for source files.
"""
