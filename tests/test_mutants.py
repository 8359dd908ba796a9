"""`make mutants` is too slow for the suite, but an edit that the source has left behind is found at once."""

import ast

from mutants.mechanisms import MECHANISMS
from tests.support.launch import ROOT


def test_every_edit_applies_once_and_leaves_valid_python():
    for mutant in MECHANISMS:
        path, old, new = mutant.edit
        source = (ROOT / path).read_text()
        assert source.count(old) == 1, mutant.name
        ast.parse(source.replace(old, new), mutant.name)
