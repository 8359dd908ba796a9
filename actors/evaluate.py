"""`python -m actors.evaluate`, another spelling of `repertory evaluate`, and `actors.evaluate(...)`."""

from repertory.actors.commands.arguments import callable_as, run_as_module
from repertory.actors.commands.evaluate import main

if __name__ == "__main__":
    run_as_module(main)
else:
    callable_as(__name__, "evaluate")
