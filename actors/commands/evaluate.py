"""Scores a checkpoint, a function or random play on fresh episodes."""

import argparse
import contextlib
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from repertory.actors.commands.arguments import add_trust, execute, parser
from repertory.actors.monitoring.status_text import score
from repertory.actors.runtime.output.streams import say
from repertory.core.errors import UsageError


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `repertory evaluate`, and returns its exit status."""
    options = parser("evaluate", __doc__)
    add_playing_options(options, "PATH")
    options.add_argument(
        "--seeds", type=_seed_list, metavar="A,B,C", help="play an episode from each of these"
    )
    options.add_argument(
        "--baseline",
        action="append",
        default=[],
        metavar="POLICY",
        help="compare on the same episodes; may be repeated",
    )
    options.add_argument(
        "--against", metavar="PATH|random|human", help="play matches, alternating sides; or module:function"
    )
    options.add_argument("--video", type=Path, metavar="DIR", help="write each episode there, as an MP4")
    options.add_argument("--json", action="store_true", help="print mean_return, returns, lengths and more")
    return execute(options, _evaluate, argv)


def add_playing_options(options: argparse.ArgumentParser, policy: str) -> None:
    """Adds the arguments that say who plays which episodes. The help calls the first one `policy`."""
    options.add_argument(
        "path",
        metavar=policy,
        help="a checkpoint, a run directory (its best, else its latest), random or module:function",
    )
    options.add_argument(
        "overrides", nargs="*", metavar="key.path=value", help="settings that replace the run's"
    )
    options.add_argument("--episodes", type=int, default=10, metavar="N", help="default: 10")
    options.add_argument("--seed", type=int, default=0, metavar="S", help="default: 0")
    options.add_argument("--sample", action="store_true", help="act as a collector does, not greedily")
    add_trust(options)


def playing_overrides(arguments: argparse.Namespace, players: Sequence[Any]) -> dict[str, Any]:
    """Checks those arguments and returns their overrides. It lets a player be in the working folder."""
    from repertory.core.config.load import parse_overrides
    from repertory.core.settings.types import is_reference

    if arguments.episodes < 1 or arguments.seed < 0:
        raise UsageError("--episodes must be at least 1, and --seed at least 0")
    overrides = parse_overrides(arguments.overrides)
    for key, option in (("evaluator.episodes", "--episodes"), ("seed", "--seed")):
        if key in overrides:
            raise UsageError(f"{key} is a setting of training; here, use {option}")
    if any(map(is_reference, players)) and Path.cwd().as_posix() not in sys.path:
        sys.path.append(Path.cwd().as_posix())
    return overrides


def _evaluate(arguments: argparse.Namespace) -> int:
    overrides = playing_overrides(arguments, [arguments.path, arguments.against, *arguments.baseline])
    with contextlib.redirect_stdout(sys.stderr):  # What an environment prints must not spoil the JSON.
        summary = _play(arguments, overrides)
    if arguments.json:
        say(json.dumps(summary))
    else:
        _print_summary(summary)
    return 0


def _play(arguments: argparse.Namespace, overrides: dict[str, Any]) -> dict[str, Any]:
    """Plays the episodes, and returns their summary."""
    from repertory.actors.api.evaluation import evaluate
    from repertory.actors.commands.human_player import ask_a_person

    return evaluate(
        arguments.path,
        episodes=arguments.episodes,
        seed=arguments.seed,
        seeds=arguments.seeds,
        video=arguments.video,
        baselines=arguments.baseline,
        overrides=overrides,
        sample=arguments.sample,
        against=ask_a_person if arguments.against == "human" else arguments.against,
        trust=arguments.trust,
    )


def _seed_list(text: str) -> list[int]:
    try:
        return [int(seed) for seed in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError("should be whole numbers, with commas between them") from None


def _print_summary(summary: dict[str, Any]) -> None:
    measures = summary["measures"]
    returns = summary["returns"]
    interval = summary["interval"]
    interval_text = f"95% interval {score(interval[0])} to {score(interval[1])}; " if interval else ""
    say(
        f"mean return {score(summary['mean_return'])} over {len(returns)} episodes"
        f" ({interval_text}lowest {score(min(returns))}, highest {score(max(returns))},"
        f" mean length {measures['length']:,.1f})"
    )
    if "wins" in summary:
        say("{wins} wins, {draws} draws, {losses} losses".format_map(summary))
    for name, value in measures.items():
        if name not in ("return", "length") and not name.endswith("_rate"):
            say(f"{name} {score(value)}")
    for name, baseline in summary.get("baselines", {}).items():
        say(f"{name}: mean return {score(baseline['mean_return'])}; {_verdict(baseline)}")


def _verdict(baseline: dict[str, Any]) -> str:
    """Says how the policy compares with a baseline."""
    difference, interval = baseline["difference"], baseline["difference_interval"]
    text = f"the policy gets {score(abs(difference))} {'less' if difference < 0 else 'more'}"
    if not interval:
        return text
    low, high = interval
    verdict = "better" if low > 0 else "worse" if high < 0 else "no clear difference"
    return f"{text} (paired 95% interval {score(low)} to {score(high)}: {verdict})"
