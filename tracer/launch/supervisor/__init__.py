"""The `trace record` process, which stays outside training and supervises the command.

A *launch* is one `trace record` command. A *job* is all the launches that record into one run,
usually one for each node. `trace replay` and `ranktrace.record()` reuse these modules, and the
latter runs inside training, so they may import only what the recorder may.

command         turns what the user typed into a command line
job             describes the launch, and guesses which job it belongs to
output_folder   names the run's folder, and checks that no other job is using it
launch_folder   the folder into which the launch's processes write, from creation to compaction
size_limit      drops old detail to keep that folder within --max-size
stored_snapshots  what its snapshots and their shared files take, and their deletion
thinning        which snapshots are worth keeping
earlier_attempts  the snapshots of attempts that have ended
child_process   runs the command, and forwards signals to it
"""
