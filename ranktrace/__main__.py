"""`python -m ranktrace` is the `trace` command."""

from ranktrace._cli.main import main

main()
