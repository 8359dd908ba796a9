"""`python -m actors.export`, another spelling of `repertory export`, and `actors.export(...)`."""

from repertory.actors.commands.arguments import callable_as, run_as_module
from repertory.actors.commands.export import main

if __name__ == "__main__":
    run_as_module(main)
else:
    callable_as(__name__, "export")
