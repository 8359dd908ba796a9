"""`python -m actors.report`, another spelling of `repertory report`, and `actors.report(...)`."""

from repertory.actors.commands.arguments import callable_as, run_as_module
from repertory.actors.commands.report import main

if __name__ == "__main__":
    run_as_module(main)
else:
    callable_as(__name__, "report")
