"""Repertory's first release, through its commands. They run elsewhere, so as not to import this one."""

import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from bench.scored import EPISODES, TRAININGS
from bench.timing import Scored, answer


def train(name: str, seed: int) -> Scored:
    training = TRAININGS[name]
    with tempfile.TemporaryDirectory() as folder:

        def command(*words: str) -> str:
            environment = os.environ | {"PYTHONPATH": ""}
            return subprocess.check_output(
                [sys.executable, "-m", *words], cwd=folder, env=environment, text=True
            )

        config = training.config
        if not isinstance(config, str):
            Path(folder, config := "config.yaml").write_text(json.dumps(training.config))
        settings = (f"{key}={json.dumps(value)}" for key, value in training.settings(seed).items())
        command("actors.launch", config, "run_dir=run", *settings)
        summary = json.loads(Path(folder, "run/summary.json").read_text())
        scores = json.loads(command("actors.evaluate", "run", "--episodes", str(EPISODES), "--json"))
    rate = summary["env_steps_per_second"] * summary["agent_steps"] / summary["env_steps"]
    return Scored(rate, scores["measures"][training.measure])


if __name__ == "__main__":
    answer({name: functools.partial(train, name) for name in TRAININGS})
