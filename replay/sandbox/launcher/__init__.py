"""The process that confines itself and then becomes the command.

It runs under `python -I -S`, so it uses only the standard library and relative imports.
"""
