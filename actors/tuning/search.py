"""One search: it asks Optuna for trials, confirms the best of them on fresh seeds, and writes the winner."""

import functools
import json
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import optuna
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock, JournalStorage
from optuna.trial import FrozenTrial, TrialState

from repertory.actors.monitoring.status_text import score
from repertory.actors.run_directory.directory import RunDirectory, default_path, write_json
from repertory.actors.runtime.output.streams import say
from repertory.actors.runtime.system.resource_limits import Machine
from repertory.actors.session.signals import Signals
from repertory.actors.tuning.space import Space
from repertory.actors.tuning.trials import Trial, TrialRunner
from repertory.core import files
from repertory.core.config import yaml_text
from repertory.core.config.load import LoadedConfig, find_config, load_config
from repertory.core.errors import ConfigError, RunError, UsageError
from repertory.core.playing.confidence import half_interval
from repertory.core.seeds import Seeds
from repertory.core.settings.config import Config

_FINALISTS = 3
_UNPRUNED_TRIALS = 6  # So many must have finished before any is compared with them.
_UNPRUNED_SCORES = 5  # A trial's first scores say little.
# Only finished trials are compared with, and they did well early. Their median would prune nearly all others.
_KEPT_PERCENT = 75
_MOST_FIRST_FAILURES = 5  # After so many failures and no success, the fault is not in the values.
_DECIDED = (TrialState.COMPLETE, TrialState.PRUNED, TrialState.FAIL)


@dataclass
class Search:
    """The arguments of `repertory tune`, and its work.

    Attributes:
        source: The config's path or name.
        trials: How many trials the study is to have, counting those that it has already.
        jobs: How many run at once, or None for one on each core.
        seeds: On how many fresh seeds each finalist is run.
        objective: A trial's value is its `best` checkpoint's score, or the `mean` of all its scores.
    """

    source: str
    overrides: dict[str, Any]
    space: Space
    trials: int
    jobs: int | None
    seeds: int
    objective: Literal["best", "mean"]

    def run(self, signals: Signals) -> Path:
        """Runs or continues the search, and returns the path of `best.yaml`. A signal interrupts it."""
        loaded = load_config(self.source, self.overrides)
        self._config = config = loaded.config
        self._check(config)
        cores = Machine.detect().cores
        jobs = min(self.jobs or cores, cores)

        directory = RunDirectory(config.run_dir or default_path(f"tune-{loaded.name}"))
        directory.require_unused()
        self._folder = directory.path
        with directory.locked():
            self._study = self._open_study()
            self._keep_config(loaded)
            self._runner = TrialRunner(self.source, jobs, cores, config.env.last_stage, signals)
            fewer = f" (not {self.jobs}: there are {cores} cores)" if (self.jobs or 0) > jobs else ""
            say(f"{self.trials} trials, {jobs} at a time{fewer}, in {self._folder}")
            self._runner.run(self._new_trials())
            return self._write_winner(self._confirmed(self._finalists()))

    def _check(self, config: Config) -> None:
        """Refuses a config whose trials could not be compared, and any value that its key would not take."""
        if not (config.stop.env_steps or config.stop.updates or config.stop.seconds):
            raise ConfigError("each trial needs a budget; set stop.env_steps, stop.updates or stop.seconds")
        if not config.evaluator.episodes:
            raise ConfigError("trials are compared by their scores, so evaluator.episodes cannot be 0")
        if config.cluster.mode == "ray" or config.cluster.listen:
            raise ConfigError("trials run on this machine alone; remove cluster.mode: ray and cluster.listen")
        extremes = self.space.extremes()
        firsts = {key: values[0] for key, values in extremes.items()}
        for key, values in extremes.items():
            for value in values:
                load_config(self.source, self.overrides | firsts | {key: value})

    def _keep_config(self, loaded: LoadedConfig) -> None:
        """Has the search use a copy of the config's file from now on, since the user may edit that."""
        text = find_config(Path(self.source)).read_bytes()
        self.source = str(self._folder / "searched.yaml")
        Path(self.source).write_bytes(text)
        self.overrides = self.overrides | {"import_paths": loaded.config.import_paths or [str(loaded.home)]}

    def _open_study(self) -> optuna.Study:
        """Makes the study or opens it again, and queues each trial that an interruption cut short."""
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        journal = str(self._folder / "study.log")
        Path(f"{journal}.lock").unlink(missing_ok=True)  # The folder's lock shows that its holder has gone.
        storage = JournalStorage(JournalFileBackend(journal, JournalFileOpenLock(journal)))
        pruner = optuna.pruners.PercentilePruner(
            _KEPT_PERCENT, _UNPRUNED_TRIALS, n_warmup_steps=_UNPRUNED_SCORES
        )
        study = optuna.create_study(
            storage=storage, study_name="repertory", direction="maximize", pruner=pruner, load_if_exists=True
        )
        # A sampler that began again from the same seed would repeat its first trials.
        seed = Seeds(self._config.seed).child("sampler", len(study.trials)).integer()
        study.sampler = optuna.samplers.TPESampler(seed=seed)

        question = json.dumps([self._config.resolved(), repr(self.space), self.objective])
        if study.user_attrs.get("question", question) != question:
            if not study.get_trials(states=[TrialState.COMPLETE, TrialState.PRUNED]):  # It was a mistake.
                Path(journal).unlink()
                return self._open_study()
            raise UsageError(
                f"{self._folder} holds a search of another config, --space or --objective; choose"
                " another run_dir"
            )
        study.set_user_attr("question", question)
        for trial in study.get_trials(states=[TrialState.RUNNING]):
            study.set_user_attr(f"interrupted-{trial.number}", True)
            study.tell(trial.number, state=TrialState.FAIL)
            study.enqueue_trial(trial.params)
        return study

    def _decided(self) -> list[FrozenTrial]:
        marks = self._study.user_attrs
        return [
            each
            for each in self._study.get_trials(False, _DECIDED)
            if f"interrupted-{each.number}" not in marks
        ]

    # The trials.

    def _run_of(self, name: str, parameters: dict[str, Any], seed: int, **callbacks: Any) -> Trial:
        """Returns a run of the whole budget with these parameters, since scores compare only then."""
        overrides = (
            self.overrides | self.space.overrides(parameters) | {"seed": seed, "stop.mean_return": None}
        )
        return Trial(RunDirectory(self._folder / name), overrides, **callbacks)

    def _new_trials(self) -> Iterator[Trial]:
        for _ in range(self.trials - len(self._decided())):
            asked = self._study.ask(self.space.distributions)
            yield self._run_of(
                f"trial-{asked.number:03d}",
                asked.params,
                self._config.seed + asked.number,
                on_score=functools.partial(self._on_score, asked, []),
                on_end=functools.partial(self._on_end, asked),
            )

    def _on_score(self, asked: optuna.Trial, steps: list[int], env_steps: int, value: float) -> bool:
        """Reports a score under the number of its turn, so that those at like env steps are compared."""
        every = self._config.evaluator.every_steps
        step = env_steps // every if every else len(steps) + 1
        if step in steps:
            return False
        steps.append(step)
        asked.report(value, step)
        nearly_done = env_steps >= 0.9 * (self._config.stop.env_steps or float("inf"))
        return not nearly_done and asked.should_prune()

    def _value(self, trial: Trial) -> float | None:
        """Returns what a finished run is worth, or None if it failed or never reached the last stage."""
        if trial.error or not trial.scores:
            return None
        if self.objective == "mean":
            return statistics.fmean(trial.scores)
        best: float | None = trial.directory.read_status()["best_return"]
        return best

    def _on_end(self, asked: optuna.Trial, trial: Trial) -> None:
        value = self._value(trial)
        if trial.pruned and not trial.error:
            self._study.tell(asked, state=TrialState.PRUNED)
            outcome = f"pruned at {score(trial.scores[-1])}"
        elif value is None:
            self._study.tell(asked, state=TrialState.FAIL)
            outcome = f"failed ({trial.error or 'it got no score in the last stage'}; see {trial.output})"
        else:
            self._study.tell(asked, value)
            outcome = score(value)
        say(f"trial {asked.number}: {outcome}, with {self._text(asked.params)}")
        decided = self._decided()
        if len(decided) >= _MOST_FIRST_FAILURES and all(each.state == TrialState.FAIL for each in decided):
            raise RunError(f"the first {len(decided)} trials have all failed; see {trial.output}")

    def _text(self, parameters: dict[str, Any]) -> str:
        values = self.space.overrides(parameters)
        return " ".join(f"{key}={json.dumps(value, separators=(',', ':'))}" for key, value in values.items())

    # The winner.

    def _finalists(self) -> list[FrozenTrial]:
        """Returns the best trials, no two with the same parameters."""
        finished = sorted(
            self._study.get_trials(False, [TrialState.COMPLETE]), key=lambda each: -each.values[0]
        )
        if not finished:
            raise RunError(f"no trial has finished; their output is in {self._folder}")
        distinct: dict[str, FrozenTrial] = {}
        for trial in finished:
            distinct.setdefault(self._text(trial.params), trial)
        return list(distinct.values())[:_FINALISTS]

    def _confirmed(self, finalists: list[FrozenTrial]) -> tuple[FrozenTrial, dict[int, float]]:
        """Runs the finalists on seeds that no trial has had, and returns the best with its value on each.

        A trial's own value is the highest of many, and so partly luck.
        """
        first_seed = self._config.seed + 1_000_000
        seeds = range(first_seed, first_seed + self.seeds)
        names = {
            (each.number, seed): f"confirm-{each.number:03d}-{seed}" for each in finalists for seed in seeds
        }

        def keep(trial: Trial) -> None:
            self._study.set_user_attr(trial.directory.path.name, self._value(trial))

        if seeds:
            say(f"confirming the best {len(finalists)} on {len(seeds)} fresh seed(s)")
        self._runner.run(
            self._run_of(names[each.number, seed], each.params, seed, on_end=keep)
            for each in finalists
            for seed in seeds
            if names[each.number, seed] not in self._study.user_attrs
        )
        results = []
        for each in finalists:
            values = {seed: self._study.user_attrs[names[each.number, seed]] for seed in seeds}
            failed = None in values.values()
            if seeds:
                outcome = "failed on a fresh seed" if failed else _mean_text(list(values.values()))
                say(f"trial {each.number}: {outcome}, with {self._text(each.params)}")
            if not failed:
                results.append((each, values))
        if not results:
            raise RunError(f"every finalist failed on a fresh seed; their output is in {self._folder}")
        return max(results, key=lambda result: sum(result[1].values()))

    def _write_winner(self, winner: tuple[FrozenTrial, dict[int, float]]) -> Path:
        trial, values = winner
        overrides = self.space.overrides(trial.params)
        path = self._folder / "best.yaml"
        with files.replacing(path) as file:
            file.write(
                yaml_text.dump(
                    load_config(self.source, self.overrides | overrides).config.resolved()
                ).encode()
            )
        record = {"trial": trial.number, "overrides": overrides, "value": trial.value, "fresh_seeds": values}
        write_json(self._folder / "best.json", record)
        say(f"the winner is trial {trial.number}, with {self._text(trial.params)}")
        return path


def _mean_text(values: list[float]) -> str:
    spread = half_interval(values)
    return score(statistics.fmean(values)) + ("" if spread is None else f" ± {score(spread)}")
