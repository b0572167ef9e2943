"""Writes and reads HDF5 files, using libhdf5 only for their headers.

libhdf5 can crash on a full disk or a crafted file, and leaves a file unreadable if it is killed.
So it only lays out headers and says where datasets lie, and our own code moves all the data.

file_image        lays out a new file in memory, for plain `pwrite` calls
metadata          asks libhdf5 where the datasets of a file lie
metadata_process  runs those questions in a subprocess, which may crash alone
datasets          checks the answers, and reads the datasets
chunks            compressed chunks: packs them, and unpacks them
truncated         the rows that are left in a file that lacks its end
"""
