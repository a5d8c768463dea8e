"""`python -m evalkit` runs the `evalkit` command."""

from evalkit.cli import main

main()
