import json
import random
import statistics
import tracemalloc

import numpy as np

import repertory
from repertory.actors.reporting.runs import read_runs
from repertory.core.config import yaml_text
from repertory.core.playing.confidence import bootstrap_interval


def test_a_long_curve_is_read_in_little_memory_with_its_shape_and_its_exact_ends(tmp_path):
    rows = 20_000
    (tmp_path / "config.yaml").write_text(yaml_text.dump({"seed": 0}))
    with (tmp_path / "metrics.jsonl").open("w") as file:
        for row in range(rows):
            print(json.dumps({"env_steps": 10 * row, "learner/loss": row}), file=file)
        file.write('{"env_steps": 9')  # cut short by a kill
    tracemalloc.start()
    try:
        (run,) = read_runs([tmp_path])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    curve = run.curves["learner/loss"]
    assert peak < 1 << 20 and 120 <= len(curve) <= 512
    assert curve[[0, -1]].tolist() == [[0, 0], [10 * (rows - 1), rows - 1]]
    np.testing.assert_allclose(curve[:, 1], curve[:, 0] / 10)
    assert np.diff(curve[:, 0]).max() < 10 * rows / 120, "a part of it was thinned more than a chart can hide"


def test_the_interquartile_mean_ignores_outliers_and_its_interval_is_the_bootstraps(tmp_path):
    scores = [-1000, 1, 2, 3, 4, 5, 6, 1000]
    for seed, score in enumerate(scores):
        (tmp_path / f"{seed}").mkdir()
        (tmp_path / f"{seed}/config.yaml").write_text(
            yaml_text.dump({"seed": seed, "env": {"stage": seed % 2}})
        )
        (tmp_path / f"{seed}/metrics.jsonl").write_text(
            json.dumps({"env_steps": 9, "evaluator/score": score})
        )
    repertory.report(tmp_path, "report.html")
    assert "<td>3.5 (" in (tmp_path / "report.html").read_text()

    rng, values = random.Random(0), list(range(20))
    means = sorted(statistics.fmean(sorted(rng.choices(values, k=20))[5:15]) for _ in range(10_000))
    np.testing.assert_allclose(bootstrap_interval(np.array(values)), [means[250], means[-250]], atol=0.35)
