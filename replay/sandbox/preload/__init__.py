"""Code that runs at the start of each Python process of a confined command.

It is loaded by path, so it uses only the standard library and relative imports. It helps the
script survive and protects nothing: that is the kernel's job.
"""
