"""What `launch.inject` sets up in every Python process of a recorded job, before the script runs.

process_keys    gives the process a key that is the same in a replay
process_origin  records how the process was started, so that a replay can recognise it
seeds           derives the seeds of unseeded generators from that key
import_hooks    runs a callback once the program imports a module, such as torch
config_files    copies the configuration files that the program reads; `config_filter` picks them

Launchers and helper processes pay for these imports too. So import only cheap modules of the
standard library at the top of a file, and anything else inside the function that needs it.
"""
