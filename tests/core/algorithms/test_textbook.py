"""Every algorithm's updates, one after another, against `tests.textbook`."""

import importlib
import re
import sys

import numpy as np
import pytest

import repertory
from tests.support import cases, settings
from tests.support.launch import ROOT
from tests.support.recording import record_run

RUNS = [
    pytest.param(case, native, id=f"{case.name}-{'native' if native else 'torch'}")
    for case in cases.UPDATES
    for native in case.backends
]


@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize(("case", "native"), RUNS)
def test_updates_in_a_row_are_the_textbooks(case, native):
    record, textbook = record_run(case, native), importlib.import_module(f"tests.textbook.{case.algorithm}")
    networks = textbook.train(record.run, textbook.Settings(**case.policy))
    assert len(record.updates) >= 6
    for number, (weights, network) in enumerate(zip(record.updates, networks, strict=True), 1):
        expected = network.state_dict()
        assert weights.keys() == expected.keys()
        for name, array in weights.items():
            np.testing.assert_allclose(array, expected[name], 0, 2e-5, err_msg=f"{name} in update {number}")


@pytest.mark.parametrize("algorithm", settings.ALGORITHMS)
def test_every_setting_is_off_its_default_in_some_case(algorithm):
    unmoved = [key for key, names in settings.moved(algorithm).items() if not names]
    assert not unmoved, "add a case to tests/support/cases.py, and the setting to the textbook"


@pytest.mark.parametrize(("algorithm", "key"), cases.REFUSED)
def test_a_setting_that_needs_no_case_is_refused(algorithm, key):
    given = {f"policy.{key}": cases.REFUSED[algorithm, key], "stop.env_steps": 8}
    with pytest.raises(repertory.ConfigError, match=key.rpartition(".")[2]):
        repertory.train(
            {"env": {"factory": "tests.support.games:ParallelLives"}, "cluster": {"mode": "serial"}},
            given,
            algorithm=algorithm,
        )


def test_the_textbook_imports_nothing_of_ours():
    allowed = {*sys.stdlib_module_names, "numpy", "torch", "tests.textbook"}
    for path in (ROOT / "tests/textbook").glob("*.py"):
        imported = re.findall(r"^\s*(?:from|import) (tests\.\w+|\w+)", path.read_text(), re.MULTILINE)
        assert set(imported) <= allowed, path.name
