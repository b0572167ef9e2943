"""The `trace` command.

main            the entry point, which turns every error into one line and an exit status
commands/       one file for each subcommand, with its options and its help
options         arguments and options that several commands share
output          prints answers and warnings
reading         guards the commands that read runs against damaged or crafted traces
recording       what `trace record` does around the user's command; `stop_on` is its --stop-on
approval        asks before `replay` and `verify` run a job; `termination` ends that job with them
doctor_checks   what `trace doctor` tries
demo_script/    the faulty training script of `trace demo`
"""
