"""`python -m instep`."""

from instep.cli.main import main

main()
