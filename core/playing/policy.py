"""Turns a network's outputs into actions, for batches of lanes."""

import bisect
import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from repertory.core import user_code
from repertory.core.algorithms.acting import FAULT, MASK, NOISE, Way, fault_error
from repertory.core.algorithms.base import Algorithm
from repertory.core.algorithms.context import Explorer
from repertory.core.backends.interface import Backend, Network
from repertory.core.backends.native.flat_model import FlatModel
from repertory.core.backends.select import make_network
from repertory.core.data import columns
from repertory.core.data.columns import Array, Columns
from repertory.core.envs.interface import Lanes
from repertory.core.models.spec import STATE
from repertory.core.playing.noise import NoiseAhead
from repertory.core.seeds import Seeds
from repertory.native import FORBIDDEN
from repertory.native.steps.ticks import all_zero

Calls = list[Callable[[], object]]
_copy = inspect.unwrap(np.copyto)  # without its Python function that looks for other kinds of array


def draw(shares: Sequence[float], rng: np.random.Generator) -> int:
    """Returns an index drawn in proportion to `shares`. A single share uses no random number."""
    if len(shares) == 1:
        return 0
    totals = list(itertools.accumulate(shares))
    return min(bisect.bisect(totals, rng.random() * totals[-1]), len(totals) - 1)


class InPlace(NamedTuple):
    """A `BatchPolicy`'s part in a tick, as `take_ticks` wants it.

    Attributes:
        prepare: They do what `BatchPolicy.prepare` does.
        results: Where the network must write its results.
        valid: It says whether those can be acted on as they are.
        act: They do what `BatchPolicy.act` does, and leave its result in `actions`.
    """

    prepare: Calls
    results: Columns
    valid: Callable[[], bool]
    act: Calls
    actions: Array


class BatchPolicy:
    """Chooses the actions of one policy's lanes, and keeps their recurrent state.

    It does not run the network, which may be in another process. At each tick the caller has the network run
    what `prepare` returns, and passes the results to `act`. `whole` is as for `Algorithm.way`.

    Attributes:
        choice: The columns that are recorded with each step, such as the action, a row for each lane.
        seen: What the network is given of each lane: its observation, and any recurrent state.
        mask: The flags of the choices that each lane allows, or None if there is no mask.
        after_step: What `stepped` calls.
    """

    def __init__(self, algorithm: Algorithm, lanes: Lanes, *, whole: bool = True) -> None:
        self.algorithm = algorithm
        self._whole = whole
        self.lanes = lanes
        model = algorithm.model
        self.seen = {name: lanes.observation[name] for name in model.observation.fields()}
        self.seen |= columns.allocate(model.memory, lanes.count)
        self._state = self.seen.get(STATE)
        self.choice = columns.allocate(algorithm.recorded, lanes.count)
        self._kept_outputs = {
            name: self.choice[f"output[{name!r}]"] for name in algorithm.settings.keep_outputs
        }
        self._chosen = {name: self.choice[name] for name in algorithm.choice}
        self._explore = algorithm.explore if algorithm.wiring.overrides("explore") else self._explore_by_act
        reference = getattr(algorithm.settings, "explore", None)
        if reference:
            function = user_code.resolve(reference, "policy.explore")
            self._explore = functools.partial(self._explore_by, function)
        self._draws = not (reference or algorithm.wiring.overrides("explore"))  # Those draw for themselves.
        # A user's code may ignore the mask, so its choices are checked.
        self._user_chooses = bool(reference) or any(
            map(algorithm.wiring.overrides, ("act", "explore", "greedy"))
        )
        self._custom_model = model.settings.custom
        self.mask = lanes.mask
        self._calls: dict[tuple[bool, bool], tuple[Way, Columns]] = {}  # by exploring, and masked
        self._outputs: dict[Way, Columns] = {}  # for `act_in`
        self.after_step: Calls = []
        if self._state is not None:
            ended = np.zeros((lanes.count, 1), np.bool_)
            self.after_step = [
                functools.partial(np.not_equal, lanes.end[:, None], 0, out=ended),
                functools.partial(_copy, self._state, 0, where=ended),
            ]
        self._no_faults = np.zeros(lanes.count, np.float32).tobytes()
        self._explorer: Explorer | None = None  # of this tick
        self._in_numpy = False  # whether this tick's actions are chosen from the network's outputs

    def prepare(self, explorer: Explorer | None, ticks: int = 1) -> tuple[Way, Columns]:
        """Returns the function that the network must run for this tick, and its inputs, a row for each lane.

        Without an explorer, the actions will be greedy. Noise is drawn ahead, for so many `ticks`.
        """
        key = (explorer is not None, self.mask is not None)
        way, inputs = self._calls.get(key) or self._first_call(*key)
        self._explorer, self._in_numpy = explorer, way.kind == "outputs"
        if way.masked:
            self._flagging(inputs)()
        if explorer:
            self.noise.provide(explorer, ticks)
            for advance in self.noise.advance:
                advance()
        return way, inputs

    @functools.cached_property
    def noise(self) -> NoiseAhead:
        """The noise with which it explores. A policy that only acts greedily never makes any."""
        return NoiseAhead(self.algorithm, self.lanes.count, wanted=self._draws)

    def _first_call(self, exploring: bool, masked: bool) -> tuple[Way, Columns]:
        way = self.algorithm.wiring.way(exploring=exploring, masked=masked, whole=self._whole)
        if masked:
            self.algorithm.wiring.require_maskable()
        fields = self.algorithm.wiring.acting().functions[way].inputs
        given = self.seen | (columns.prefixed(NOISE, self.noise.now) if way.kind == "exploring" else {})
        others = {name: field for name, field in fields.items() if name not in given}
        self._calls[exploring, masked] = way, given | columns.allocate(others, self.lanes.count)
        return self._calls[exploring, masked]

    def _flagging(self, inputs: Columns) -> Callable[[], object]:
        """Returns a function that writes the mask to the network's inputs."""
        assert self.mask is not None
        return functools.partial(np.not_equal, self.mask.reshape(len(self.mask), -1), 0, out=inputs[MASK])

    @functools.cached_property
    def in_place(self) -> InPlace | None:
        """What exploring does at each tick, as native functions, or None if actions are chosen in NumPy.

        Read it after `prepare`.
        """
        way, inputs = self._calls[True, self.mask is not None]
        if way.kind == "outputs":
            return None
        algorithm, count = self.algorithm, self.lanes.count
        results = columns.allocate(algorithm.wiring.acting().functions[way].outputs, count) | self._chosen
        actions = results["action"]
        act = self._keeping(results)
        if algorithm.scales_actions:
            actions = np.zeros(actions.shape)
            act.append(functools.partial(algorithm.actions.scaler(actions), results["action"]))
        if self.mask is not None and self._user_chooses:
            act.insert(0, functools.partial(self._require_allowed, results["action"], self.mask))
        prepare = [self._flagging(inputs), *self.noise.advance] if way.masked else self.noise.advance
        return InPlace(prepare, results, functools.partial(all_zero, results[FAULT]), act, actions)

    def _keeping(self, outputs: Columns) -> Calls:
        """Returns the functions that keep what is recorded of these outputs, and move the state on."""
        kept = self._kept_outputs.items() if self._explorer else ()
        calls: Calls = [functools.partial(_copy, column, outputs[name]) for name, column in kept]
        if self._state is not None:
            calls.append(functools.partial(_copy, self.choice[STATE], self._state))
            calls.append(
                functools.partial(_copy, self._state, outputs[STATE], where=self.lanes.acting[:, None])
            )
        return calls

    def act(self, outputs: Columns) -> Array:
        """Returns actions for `Envs.step`, given what the network made of this tick's inputs."""
        algorithm = self.algorithm
        if self._in_numpy:
            chosen, outputs = self._choose_in_numpy(outputs)
        else:
            if outputs[FAULT].tobytes() != self._no_faults:  # This spares each tick a NumPy reduction.
                outputs = self._without_idle_faults(outputs)
            chosen = outputs["action"]
            if self._explorer:
                for name, column in self._chosen.items():
                    column[:] = outputs[name]
        if self.mask is not None and self._user_chooses:
            self._require_allowed(chosen, self.mask)
        for keep in self._keeping(outputs):
            keep()
        return algorithm.actions.scaled(chosen) if algorithm.scales_actions else chosen

    def act_in(self, rows: Array, network: Network, way: Way, inputs: Columns) -> Array:
        """Runs the network on only some rows of what `prepare` returned, and does as `act` does.

        The actions of the other lanes mean nothing.
        """
        if way not in self._outputs:
            fields = self.algorithm.wiring.acting().functions[way].outputs
            self._outputs[way] = columns.allocate(fields, self.lanes.count)
        outputs = self._outputs[way]
        for name, output in network(way, {name: column[rows] for name, column in inputs.items()}).items():
            outputs[name][rows] = output
        return self.act(outputs)

    def replace_action(self, row: int | Array, action: Array) -> None:
        """Has the step of some lanes recorded with another action, in the form that `act` returns."""
        algorithm = self.algorithm
        self.choice["action"][row] = (
            algorithm.actions.unscaled(action) if algorithm.scales_actions else action
        )

    def _without_idle_faults(self, outputs: Columns) -> Columns:
        """Raises an error for NaN or infinity in a lane that acts. In an idle lane, they become numbers.

        An idle lane shows a terminal observation or none, of which a user's model may make anything.
        """
        if fault := int(outputs[FAULT][self.lanes.acting].max(initial=0)):
            raise fault_error(self.algorithm, fault)
        return {name: np.nan_to_num(output, posinf=0, neginf=0) for name, output in outputs.items()}

    def _choose_in_numpy(self, outputs: Columns) -> tuple[Array, Columns]:
        """Runs `explore` or `greedy`.

        Returns the actions, and the outputs that they were chosen from, unmasked.
        """
        algorithm = self.algorithm
        acting = self.lanes.acting
        if self._custom_model and not acting.all():
            outputs = {name: np.where(acting[:, None], output, 0) for name, output in outputs.items()}
        name = algorithm.model.acting[0]
        masked = (
            outputs
            if self.mask is None
            else outputs | {name: algorithm.actions.masked(outputs[name], self.mask)}
        )
        if not self._explorer:
            return algorithm.greedy(masked), outputs
        # A user's code may change the outputs that it is given.
        kept = outputs | {name: outputs[name].copy() for name in self._kept_outputs}
        self._explore(masked, self.choice, self._explorer)
        return self.choice["action"], kept

    def _explore_by_act(self, outputs: Columns, choice: Columns, explorer: Explorer) -> None:
        """Does what a built-in `explore` does, with the noise that the network would have been given."""
        self.algorithm.wiring.chooser(outputs, choice, self.noise.now)

    def _explore_by(self, function: Any, outputs: Columns, choice: Columns, explorer: Explorer) -> None:
        """Explores with the function that `policy.explore` names."""
        if self.algorithm.wiring.overrides("explore"):  # it may record more columns than the action
            self.algorithm.explore(outputs, choice, explorer)
        chosen = np.asarray(function(outputs, explorer))
        low, high = self.algorithm.actions.limits["action"]
        if chosen.shape != choice["action"].shape or not ((chosen >= low) & (chosen <= high)).all():
            raise ValueError(
                f"policy.explore must return actions of shape {choice['action'].shape}, within their space"
            )
        choice["action"][:] = chosen

    def _require_allowed(self, chosen: Array, mask: Array) -> None:
        if (self.algorithm.actions.forbidden(chosen, mask) & self.lanes.acting).any():
            raise ValueError(
                "policy.explore, or the algorithm's own act, explore or greedy, chose an action that the mask"
                f" forbids; leave out those whose flag is false, or whose first output is {FORBIDDEN:g}"
            )

    def stepped(self) -> None:
        """Clears the recurrent state of the lanes whose episode has ended. Call it after `Envs.step`."""
        for call in self.after_step:
            call()

    def forget(self, lanes: Array) -> None:
        """Clears the recurrent state of the lanes that are flagged."""
        if self._state is not None:
            self._state[lanes] = 0

    @contextlib.contextmanager
    def memory_kept(self, lanes: Array | slice = slice(None)) -> Iterator[None]:
        """Returns a context after which the recurrent state is as it was, in all lanes or those flagged."""
        before = None if self._state is None else self._state[lanes].copy()
        yield
        if self._state is not None:
            self._state[lanes] = before


@dataclass(frozen=True, eq=False)
class NetworkPolicy:
    """A network with one set of weights, ready to act.

    If `sample`, it draws its actions with `explorer`, as a collector would. Otherwise it acts greedily.
    """

    algorithm: Algorithm
    network: Network
    explorer: Explorer
    sample: bool = False

    @property
    def acting_bytes(self) -> int:
        """The size of the weights that acting reads, which leaves out the critics."""
        arrays: Any = self.network.weights.arrays
        names = self.algorithm.model.acting_weights(arrays).keys() - {"moments.returns"}
        return sum(arrays[name].nbytes for name in names)

    def bind(self, lanes: Lanes) -> "_NetworkLanes":
        """Returns what plays these lanes with the network."""
        return _NetworkLanes(self, lanes)

    @classmethod
    def of(
        cls,
        algorithm: Algorithm,
        backend: Backend,
        weights: Columns | Array | None,
        rng: np.random.Generator,
        sample: bool = False,
    ) -> "NetworkPolicy":
        """Builds the network from named weights or from their bytes, or leaves it untrained with None.

        The policy explores as at the end of every schedule.
        """
        network = make_network(algorithm.wiring.acting(), backend)
        if isinstance(weights, dict):
            network.weights.assign(weights)
        elif weights is not None:
            network.weights.bytes[:] = weights
        elif algorithm.model.users_code:  # Weights of zeros may not suit a user's module.
            network.weights.bytes[:] = FlatModel(algorithm.model, None, seeds=Seeds(0)).weights().bytes
        network.refresh()
        return cls(algorithm, network, Explorer.settled(rng), sample)


class _NetworkLanes:
    """Plays lanes with a network, and keeps their recurrent state."""

    def __init__(self, policy: NetworkPolicy, lanes: Lanes) -> None:
        self._policy = policy
        self._batch_policy = BatchPolicy(policy.algorithm, lanes, whole=policy.network.native)
        self.stepped = self._batch_policy.stepped

    def act(self, rows: Array) -> Array:
        policy = self._policy
        call = self._batch_policy.prepare(policy.explorer if policy.sample else None)
        chosen: Array = self._batch_policy.act_in(rows, policy.network, *call)[rows]
        return chosen
