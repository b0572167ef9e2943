"""What the format needs of the file system beyond plain reads and writes.

globbing     lists a folder that another process may be removing
locks        shows that a process is still writing to its folder
permissions  keeps a copy as private as its original
trust        refuses links and devices in a run, which may be a stranger's
"""
