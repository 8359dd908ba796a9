"""Records data of mixed quality, and compares what BC, IQL and d3rlpy's IQL learn from the same file.

It rewrites their table in docs/design/results.md, and keeps the rows that it did not rerun. The data sets are
kept under .peers/data, so delete them there to record new ones.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import repertory
from bench.pages import figure, rewrite
from bench.peers import install
from bench.timing import DATA
from repertory.actors.api.evaluation import record

KEPT = Path(__file__).with_name("offline.json")
STEPS, UPDATES, WIDTH, SEEDS = 100_000, 50_000, 128, 5
CONTENDERS = {"bc": "BC", "iql": "IQL", "d3rlpy": "d3rlpy's IQL"}


class Task(NamedTuple):
    """An environment whose episodes have one length, and the env steps of two SAC runs that play it."""

    env: str
    length: int
    config: str
    trained_for: tuple[int, int]


TASKS = {
    "pendulum": Task("Pendulum-v1", 200, "sac", (4_000, 15_000)),
    "half-cheetah": Task("HalfCheetah-v5", 1000, "sac-half-cheetah", (25_000, 60_000)),
}


def recorded(policy: str, out: Path, env: str, episodes: int, seed: int = 0) -> Path:
    """Records a data set, unless it is there already."""
    if not out.exists():
        record(policy, out, episodes=episodes, seed=seed, overrides={"env.id": env}, sample=True, trust=False)
    return out


def mixed(name: str) -> Path:
    """Returns a data set with 40% random steps, and 30% from each of the two runs as it would explore."""
    from minari.dataset.minari_storage import MinariStorage

    task, out = TASKS[name], DATA / name
    if out.exists():
        return out
    tenth = STEPS // task.length // 10
    with tempfile.TemporaryDirectory() as folder:
        parts = []
        for steps in task.trained_for:
            run = f"{folder}/run-{steps}"
            settings = {
                "run_dir": run,
                "evaluator.episodes": 0,
                "stop": {"env_steps": steps, "mean_return": None},
            }
            repertory.train(task.config, settings, quiet=True)
            parts.append(recorded(run, Path(folder, str(steps)), task.env, 3 * tenth, seed=steps))
        storage = MinariStorage.read(recorded("random", out, task.env, 4 * tenth) / "data")
        for part in parts:
            storage.update_from_storage(MinariStorage.read(part / "data"))
    return out


def run(name: str, contender: str, seed: int) -> dict[str, float]:
    """Trains on one thread, and scores the last weights. The environment plays no part until then."""
    data = mixed(name)
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        policy: Any = folder
        if contender == "d3rlpy":
            policy = _by_d3rlpy(data, seed, Path(folder, "policy.pt"))
        else:
            config = {
                "data": {"source": data},
                "policy": {"algorithm": contender, "normalize_observations": True},
                "learner": {"threads": 1},
                "stop": {"updates": UPDATES},
            }
            settings = {"seed": seed, "run_dir": folder, "policy.model.hidden": [WIDTH, WIDTH]}
            repertory.train(config, settings, quiet=True)
        seconds = time.perf_counter() - began
        score = repertory.evaluate(policy, TASKS[name].env, episodes=100, seed=seed)["mean_return"]
    print(f"{name} {contender} {seed}: scores {score:g} after {seconds:.0f} s", flush=True)
    return {"score": round(score, 1), "seconds": round(seconds)}


def _by_d3rlpy(data: Path, seed: int, file: Path) -> Any:
    import torch

    install.install("d3rlpy")
    command = [
        install.python("d3rlpy"),
        "-m",
        "bench.peers.d3rlpy_iql",
        "learn",
        seed,
        data,
        WIDTH,
        UPDATES,
        file,
    ]
    subprocess.run(list(map(str, command)), cwd=install.ROOT, check=True, stdout=subprocess.DEVNULL)
    torch.set_num_threads(1)  # More threads make single observations very slow on a busy machine.
    module = torch.jit.load(file)
    return lambda observation: (
        module(torch.tensor(observation[None], dtype=torch.float32))[0].detach().numpy()
    )


def _mean_return(name: str) -> float:
    import minari

    return statistics.fmean(each.rewards.sum() for each in minari.MinariDataset(mixed(name) / "data"))


def table(results: dict[str, Any]) -> str:
    lines = ["| task | policy | median | worst | best | seconds |", "|---|---|--:|--:|--:|--:|"]
    for name, task in TASKS.items():
        if name in results:
            lines.append(f"| {task.env} | the data | {figure(results[name])} |  |  |  |")
        for contender, title in CONTENDERS.items():
            if runs := results.get(f"{name} {contender}"):
                scores = [each["score"] for each in runs]
                seconds = statistics.median(each["seconds"] for each in runs)
                cells = map(figure, (statistics.median(scores), min(scores), max(scores), seconds))
                lines.append(f"|  | {title} | {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    options = argparse.ArgumentParser("python -m bench.offline", description=__doc__)
    options.add_argument("--tasks", nargs="*", choices=TASKS, default=list(TASKS))
    options.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    arguments = options.parse_args()
    results = json.loads(KEPT.read_text()) if KEPT.exists() else {}
    for name in arguments.tasks:
        results[name] = round(_mean_return(name), 1)
        for contender in arguments.only:
            results[f"{name} {contender}"] = [run(name, contender, seed) for seed in range(SEEDS)]
            KEPT.write_text(json.dumps(results, indent=1) + "\n")
    rewrite("design/results.md", "offline", table(results))


if __name__ == "__main__":
    main()
