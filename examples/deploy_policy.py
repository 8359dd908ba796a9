"""Deploying a policy: train it, export it to ONNX, and let a server without Repertory play it.

It shows `repertory export`, whose file holds the whole greedy policy, here with its normalisation of
observations. The server is `serving/policy_server.py`, which needs only onnxruntime and NumPy.

    pip install ".[onnx]" onnxruntime
    python examples/deploy_policy.py
"""

import json
import subprocess
import sys
from pathlib import Path

import gymnasium

import repertory

SERVER = Path(__file__).parent / "serving" / "policy_server.py"


def mean_return(policy_file: Path, episodes: int = 5) -> float:
    """Plays CartPole, asking the server for every action."""
    env, total = gymnasium.make("CartPole-v1"), 0.0
    command = [sys.executable, str(SERVER), str(policy_file)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdin and server.stdout
        for seed in range(episodes):
            observation, _ = env.reset(seed=seed)
            terminated = truncated = False
            while not (terminated or truncated):
                print(json.dumps(observation.tolist()), file=server.stdin, flush=True)
                action = json.loads(server.stdout.readline())
                observation, reward, terminated, truncated, _ = env.step(action)
                total += float(reward)
    return total / episodes


def main() -> None:
    overrides = {"policy.normalize_observations": True, "stop.env_steps": 1_000_000}
    result = repertory.train("ppo.yaml", overrides)

    policy_file = result.run_dir / "policy.onnx"
    export = [sys.executable, "-m", "repertory", "export", str(result.run_dir), "--out", str(policy_file)]
    subprocess.run(export, check=True)

    served = mean_return(policy_file)
    print(f"The served policy has a return of {served:.0f}. The most is 500, and random pushes get about 22.")
    assert served > 200


if __name__ == "__main__":
    main()
