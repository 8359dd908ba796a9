"""Every setting of every algorithm, read from their classes, and the cases that move each off its default."""

import functools

from pydantic import BaseModel

from repertory import parts
from tests.support import cases

ALGORITHMS = {
    name.lower(): found
    for name in parts.__all__
    if parts.Algorithm in (found := getattr(parts, name)).__mro__[1:]
}


def _flat(section, prefix=""):
    """By dotted key. A section without defaults of its own, as a schedule is, counts as one value."""
    values = {}
    for name, value in section:
        if isinstance(value, BaseModel) and not any(
            f.is_required() for f in type(value).model_fields.values()
        ):
            values |= _flat(value, f"{prefix}{name}.")
        else:
            values[prefix + name] = value
    return values


def _values(algorithm, policy):
    return _flat(ALGORITHMS[algorithm].Settings.model_validate({"algorithm": algorithm} | policy))


@functools.cache
def moved(algorithm):
    """For each of its settings that it has a use for, the names of the cases in which it is not the default."""
    own = {case.name: _values(algorithm, case.policy) for case in cases.ALL if case.algorithm == algorithm}
    return {
        key: [name for name, values in own.items() if values[key] != default]
        for key, default in _values(algorithm, {}).items()
        if key != "algorithm"
        and (algorithm, key) not in cases.UNUSED
        and not key.startswith(cases.INHERITED.get(algorithm, ()))
    }
