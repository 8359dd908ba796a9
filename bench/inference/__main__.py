"""Times observers that ask one agent for actions. One flag may take several values, separated by commas."""

import argparse
import dataclasses
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bench.inference import report
from bench.inference.workload import BACKENDS, Workload, measure


def _flag(text: str) -> bool:
    return ("no", "false", "f", "n", "0", "yes", "true", "t", "y", "1").index(text.lower()) >= 5


def _at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if int(text) < least:
            raise ValueError(text)
        return int(text)

    return parse


def _shape(text: str) -> str:
    if not re.fullmatch(r"[1-9][0-9]*(-[1-9][0-9]*)*", text):
        raise ValueError(text)
    return text


_SWEEPABLE: dict[str, tuple[Callable[[str], Any], str]] = {
    "world_size": (_at_least(3), "3 or more: the observers, the agent and the coordinator"),
    "batch": (_flag, "true or false"),
    "state_size": (_shape, "a shape such as 10-20-10"),
    "nlayers": (_at_least(0), "the number of layers after the first"),
    "out_features": (_at_least(1), "the width of each layer, and the number of actions"),
}


def main() -> None:
    options = argparse.ArgumentParser("python -m bench.inference", description=__doc__)
    options.add_argument("--backend", choices=BACKENDS, default="repertory")
    for name, default in (
        dataclasses.asdict(Workload()) | {"output_file_path": "benchmark_report.json"}
    ).items():
        meaning = (
            _SWEEPABLE[name][1] if name in _SWEEPABLE else "for torch-rpc" if "master" in name else "JSON"
        )
        spellings = dict.fromkeys((f"--{name.replace('_', '-')}", f"--{name}"))
        options.add_argument(*spellings, default=str(default), help=f"{meaning} (default: {default})")
    results = vars(options.parse_args())
    values = {}
    for name, (parse, meaning) in _SWEEPABLE.items():
        try:
            values[name] = [parse(text.strip()) for text in results[name].split(",")]
        except ValueError:
            options.error(f"--{name} should be {meaning}, not {results[name]!r}")
        results[name] = values[name][0]
    swept = [name for name in values if len(values[name]) > 1]
    if len(swept) > 1:
        options.error(f"only one flag may take several values, not {' and '.join(swept)}")
    path = Path(results["output_file_path"])
    if not path.parent.is_dir():
        options.error(f"there is no directory {path.parent}")
    base = Workload(**{field.name: results[field.name] for field in dataclasses.fields(Workload)})
    changes: list[dict[str, Any]] = [{name: value} for name in swept for value in values[name]] or [{}]
    for name in swept:
        del results[name]
        results["x_axis_name"] = name
    results["benchmark_results"] = [
        report.percentiles(measure(results["backend"], dataclasses.replace(base, **change))) | change
        for change in changes
    ]
    path.write_text(json.dumps(results, indent=2) + "\n")
    print(report.table(results))
    report.plot(results, path.with_suffix(".png"))
    print(f"\nwrote {path} and {path.with_suffix('.png')}")


if __name__ == "__main__":
    main()
