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
        ("dqn's target ignores the mask", "dqn", "self._next_mask(batch))", "None)"),
        ("dueling keeps the mean advantage", "dqn-dueling", "q - q.mean(1, keepdim=True)", "q"),
        ("dqn drops importance weights", "dqn", 'batch["weight"] * losses', "losses"),
        ("dqn's priorities are squared", "dqn", "(q.detach() - target).abs()", "(q.detach() - target).square()"),
        ("dqn's quantiles lie at the starts of their shares", "dqn-quantiles", "device=q.device) + 0.5)", "device=q.device) + 0.0)"),
        ("dqn's quantiles are pulled from the wrong side", "dqn-quantiles", "pairs[1] < pairs[0]", "pairs[1] > pairs[0]"),
        ("dqn's quantile loss grows with the Huber threshold", "dqn-quantiles", "(count * delta)", "count"),
        ("dqn chooses by its best quantile", "dqn-quantiles", "q.mean(2) if", "q.amax(2) if"),
    ],
    "core/algorithms/off_policy.py": [
        ("a sequence's target takes the wrong step's mask", "dqn-lstm", "batch[self.mask][self._next_rows(batch)]", "batch[self.mask]"),
        ("sac's sequences bootstrap from the same step", "sac-lstm", "else features)[self._next_rows(batch)]", "else features)"),
        ("sac's policy trains on the burn-in", "sac-lstm", '(batch["weight"] > 0).float()', '(batch["weight"] >= 0).float()'),
        ("the critics of sac, td3 and iql drop importance weights", "sac-shared", 'batch["weight"] * error', "error"),
        ("the critics' priority in sac and td3 is their larger error", "td3-shared", "error.abs().mean(1)", "error.abs().amax(1)"),
        ("the likelihood of bc and iql ignores the mask", "bc-lstm", "policy, self._mask_of(batch))", "policy, None)"),
    ],
    "core/algorithms/sac.py": [
        ("sac's targets jump", "sac", "share=settings.tau", "share=1"),
        ("sac's targets never move", "sac", "share=settings.tau", "share=0"),
        ("sac takes the higher critic", "sac", "(), reals).amin(1)", "(), reals).amax(1)"),
        ("sac takes the higher critic of a choice", "sac-choices", "torch.minimum", "torch.maximum"),
        ("sac's target has no entropy", "sac", "value + temperature * entropy", "value"),
        ("sac's density ignores the tanh", "sac", " + log_slope).sum(1)", ").sum(1)"),
        ("sac's target uses the online encoder", "sac-encoder", "self._next_features(model.target, batch)", "self._next_features(model, batch)"),
        ("sac's target ignores the mask", "sac-choices", "self._next_mask(batch)", "None"),
        ("sac's policy ignores the mask", "sac-choices", "self._mask_of(batch)", "None"),
        ("sac aims for the entropy of choices that are forbidden", "sac-choices", "if self.mask:", "if False:"),
        ("sac's hybrid entropy lacks the reals", "sac-hybrid", "entropy - (probs * log_probs)", "0 - (probs * log_probs)"),
    ],
    "core/algorithms/td3.py": [
        ("td3's targets move at every update", "td3", "tau, every=settings.policy_delay", "tau"),
        ("td3's policy trains at every update", "td3", "actor_lr, every=settings.policy_delay", "actor_lr"),
        ("td3's next action is the online policy's", "td3", 'model.target.head("policy"', 'model.head("policy"'),
        ("td3's next action may leave its bounds", "td3", '["next_noise"]).clamp(-1, 1)', '["next_noise"])'),
        ("td3's target takes the higher critic", "td3", ".amin(1)", ".amax(1)"),
        ("td3's policy follows the last critic", "td3", 'model, "q1", features', "model, self._critics[-1], features"),
        ("td3 explores outside its bounds", "td3", 'noise["values"]).clamp(-1, 1)', 'noise["values"])'),
    ],
    "core/algorithms/iql.py": [
        ("iql's value follows the online critics", "iql", "self._values(model.target, model.target.features", "self._values(model, model.features"),
        ("iql's value follows the higher critic", "iql", ".amin(1)", ".amax(1)"),
        ("iql fits a lower expectile", "iql", "(advantage < 0)", "(advantage > 0)"),
        ("iql bootstraps from the target's value", "iql", 'model.head("value", self._next', 'model.target.head("value", self._next'),
        ("iql's value drops importance weights", "iql", 'batch["weight"] * weight', "weight"),
        ("iql's policy drops importance weights", "iql", 'batch["weight"] * exponent', "exponent"),
        ("iql's mean is not squashed", "iql", ":].tanh()) * (-log_std)", ":]) * (-log_std)"),
    ],
    "core/algorithms/bc.py": [
        ("bc never squashes", "bc", "reals.tanh() if self.squashes else reals", "reals"),
        ("bc drops importance weights", "bc", 'batch["weight"] * errors', "errors"),
    ],
    "core/algorithms/vdn.py": [
        ("vdn averages its agents", "vdn", "values.sum(1)", "values.mean(1)"),
        ("vdn counts the dead", "vdn", ".T.where(flags, 0)", ".T"),
        ("vdn bootstraps from those that acted before", "vdn", "following(ACTING)", "acting"),
        ("qmix mixes its target with the online mixer", "qmix", "self.mix(model.target,", "self.mix(model,"),
        ("qmix mixes its target by the state before", "qmix", "following(CENTRAL)", "batch.get(CENTRAL)"),
    ],
    "core/algorithms/qmix.py": [
        ("qmix's first weights may be negative", "qmix", ".float().abs()", ".float()"),
        ("qmix's second weights may be negative", "qmix", '["second"](central).abs()', '["second"](central)'),
    ],
    "actors/acting/joint_steps.py": [
        ("a team of vdn ends with its first agent", "vdn", " * ~self._playing.any(1)", ""),
        ("a team of vdn bootstraps from an agent that terminated", "vdn", " & (self._end == TRUNCATED)", ""),
        ("a team of vdn is paid for the dead", "vdn", "sum(1, where=rewarded)", "sum(1)"),
    ],
    "core/datasets/episodes.py": [
        ("iql's data has no terminations", "iql", "TERMINATED, TRUNCATED)", "TRUNCATED, TRUNCATED)"),
        ("bc's data is not scaled", "bc", "chosen = layout.unscaled(chosen)", "pass"),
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
        ("priorities are never updated", "dqn", "self.tree.update(rows, priorities, self.alpha, _FLOOR)", "pass"),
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
