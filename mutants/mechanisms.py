"""Mutants of the mechanisms that no setting switches, each of which is broken by one edit of the source.

An edit matches text, which must be in its file exactly once. When that text changes, change the edit too.
"""

from mutants.trial import Edit, Mutant
from repertory.native import TERMINATED, TRUNCATED

_SWAP_VTRACE_LIMITS = (
    "rho_max=settings.rho_max,\n            c_max=settings.c_max",
    "rho_max=settings.c_max,\n            c_max=settings.rho_max",
)

# Each file's edits give what is broken, the tests that should notice (pytest's -k), the text, and what replaces it.
_EDITS: dict[str, list[tuple[str, str, str, str]]] = {
    "core/algorithms/dqn.py": [
        ("dqn copies to its target at every update", "dqn", "every=settings.target_every", "every=1"),
        ("dqn never copies to its target", "dqn", "every=settings.target_every", "every=10**9"),
        ("no double Q", "dqn", '["q"] if self.settings.double else next_q', '["q"] if False else next_q'),
        ("no double Q on sequences", "dqn-lstm", "online_q[next_rows] if self.settings.double else next_q", "next_q"),
        ("always double Q", "dqn-single", '["q"] if self.settings.double else next_q', '["q"]'),
        ("always double Q on sequences", "dqn-gru", "online_q[next_rows] if self.settings.double else next_q", "online_q[next_rows]"),
        ("sequences bootstrap from the online network", "dqn-gru", "model.target.run(batch)", "model.run(batch)"),
        ("dqn's target ignores the mask", "dqn", "masked_logits(choosing_q, next_mask)", "choosing_q"),
        ("a sequence's target takes the wrong step's mask", "dqn-lstm", "batch[self.mask][next_rows]", "batch[self.mask]"),
        ("dueling keeps the mean advantage", "dqn-dueling", "q - q.mean(1, keepdim=True)", "q"),
        ("dqn drops importance weights", "dqn", 'batch["weight"] * huber', "huber"),
        ("dqn's priorities are squared", "dqn", "(q.detach() - target).abs()", "(q.detach() - target).square()"),
    ],
    "core/algorithms/sac.py": [
        ("sac's targets jump", "sac", "share=settings.tau", "share=1"),
        ("sac's targets never move", "sac", "share=settings.tau", "share=0"),
        ("sac's target takes the higher critic", "sac", "next_q.amin(1)", "next_q.amax(1)"),
        ("sac's actor follows the higher critic", "sac", '"encoded"], action).amin(1)', '"encoded"], action).amax(1)'),
        ("sac's target has no entropy", "sac", ".amin(1) - temperature * next_log_prob", ".amin(1)"),
        ("sac's density ignores the tanh", "sac", " + log_slope).sum(1)", ").sum(1)"),
        ("sac drops importance weights", "sac-shared", "batch.weight * error", "error"),
        ("sac's target uses the online encoder", "sac-encoder", "model.target.encode(next_observation)", "model.encode(next_observation)"),
    ],
    "core/algorithms/objectives.py": [
        ("an objective trains the parts of others", "sac", "with model.training_only(name):", "if True:"),
        ("a later objective's gradient goes back through an earlier one", "sac", "lambda leaf: leaf.detach()", "lambda leaf: leaf"),
    ],
    "core/algorithms/acting.py": [
        ("masks are ignored", "ppo-shared", ".flatten(1) == 0, FORBIDDEN)", ".flatten(1) < 0, FORBIDDEN)"),
        ("a sample ignores the last weight", "epsilon or samples", "totals[:, -1:]", "totals[:, -2:-1]"),
    ],
    "core/algorithms/actor_critic.py": [
        ("the ratio is not clipped", "ppo-clipped", "ratio.clamp(1 - clip, 1 + clip)", "ratio"),
        ("the value's clip is not pessimistic", "ppo-clipped", "error.maximum(", "error.minimum("),
        ("the policy ignores the mask", "ppo-shared", "batch[self.mask] if self.mask else None", "None"),
        ("a hybrid action's reals have no density", "ppo-lagging", "log_prob = log_prob - (0.5", "log_prob = log_prob - 0 * (0.5"),
        ("a round's last value starts from no state", "ppo-lstm", "outputs[STATE][closing_rows - 1]", "0 * outputs[STATE][closing_rows - 1]"),
    ],
    "core/algorithms/on_policy.py": [
        ("advantages are never normalised", "ppo", "if settings.normalize_advantage:", "if False:"),
        ("advantages are not centred", "ppo", "(advantage - advantage[steps].mean())", "advantage"),
        ("closing rows count among the advantages", "ppo", "advantage[steps].std()", "advantage.std()"),
        ("a round is not shuffled", "ppo", "trainer.rng.permutation(len(sequences))", "np.arange(len(sequences))"),
        ("a cell's state runs on into the next episode", "ppo-lstm", "mark[:-1] != STEP", "mark[:-1] != mark[:-1]"),
        ("rewards are scaled by their own deviation", "impala", "batch.host[RUNNING_RETURN]", "reward"),
    ],
    "core/algorithms/ppo.py": [
        ("the critic's target is the advantage", "ppo", '"target": value + advantage', '"target": advantage'),
    ],
    "core/algorithms/appo.py": [
        ("appo has no V-trace ratios", "appo", 'log_prob - batch.host["log_prob"]', "0 * log_prob"),
        ("appo swaps V-trace's limits", "appo", *_SWAP_VTRACE_LIMITS),
        ("appo's advantage looks one step ahead", "appo", "np.roll(target, -1)", "np.roll(value, -1)"),
    ],
    "core/algorithms/impala.py": [
        ("impala has no V-trace ratios", "impala", 'log_prob - batch.host["log_prob"]', "0 * log_prob"),
        ("impala swaps V-trace's limits", "impala", *_SWAP_VTRACE_LIMITS),
    ],
    "core/algorithms/a3c.py": [
        ("a3c's critic's target is the advantage", "a3c", '"target": value + advantage', '"target": advantage'),
    ],
    "core/replay/batches.py": [
        ("replay bootstraps past a termination", "dqn", "[:count] = discounts", "[:count] = np.where(discounts, discounts, self.gamma)"),
        ("replay discounts n steps as one", "dqn", "[:count] = discounts", "[:count] = self.gamma * (discounts > 0)"),
        ("a sequence has no importance weight", "dqn-lstm", "weights[:, None]", "1"),
        ("a sequence's priority is its mean error", "dqn-lstm", "_MAX_ERROR_SHARE = 0.9", "_MAX_ERROR_SHARE = 0"),
        ("the burn-in is trained on", "dqn-lstm", "(time >= self.burn_in) & ", ""),
    ],
    "core/replay/round_table.py": [
        ("a round bootstraps past a termination", "ppo", "] = out_marks", f"] = np.where(out_marks == {TERMINATED}, {TRUNCATED}, out_marks)"),
        ("a round takes a truncation for a termination", "ppo", "] = out_marks", f"] = np.where(out_marks == {TRUNCATED}, {TERMINATED}, out_marks)"),
    ],
    "actors/acting/fragment_writer.py": [
        ("every truncation is a termination", "dqn", "list(self.batch_policy.after_step)", "[*self.batch_policy.after_step, lambda: np.putmask(lanes.end, lanes.end != 0, TERMINATED)]"),
    ],
    "actors/acting/tick_loop.py": [
        ("the native loop keeps a state past its episode", "ppo-lstm", "stepped += writer.after_step", "pass"),
        ("the native loop never moves a state on", "ppo-lstm", "act += in_place.act", "pass"),
    ],
    "core/replay/samplers.py": [
        ("replay ignores alpha", "dqn-shared", "settings.alpha if", "0.6 if"),
        ("uniform replay has priorities", "dqn-single", '== "prioritized" else 0', '== "prioritized" else 0.6'),
        ("priorities are never updated", "dqn", "self._tree.update(rows, priorities, self._alpha, _FLOOR)", "pass"),
        ("a new step does not get the highest priority", "dqn", "highest or 1", "1"),
    ],
    "core/replay/table.py": [
        ("replay ignores beta's schedule", "dqn-shared", "beta.at(env_steps,", "beta.at(0,"),
    ],
    "core/settings/schedule.py": [
        ("every schedule counts env steps", "a3c", 'self.unit == "updates"', "False"),
        ("every schedule is linear", "a3c", 'self.schedule == "exponential"', "False"),
        ("a linear schedule runs past its end", "dqn-dueling", "max(1 - progress, 0)", "1 - progress"),
    ],
    "core/models/memory.py": [
        ("the gradient goes back through the burn-in", "dqn-lstm", "state = state.detach()", "pass"),
    ],
    "core/playing/policy.py": [
        ("a collector's state outlives its episode", "ppo-lstm", "functools.partial(_copy, self._state, 0, where=ended)", "list"),
    ],
}  # fmt: skip

MECHANISMS = [
    Mutant(name, tests, Edit(path, old, new))
    for path, edits in _EDITS.items()
    for name, tests, old, new in edits
]
