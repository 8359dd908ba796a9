"""VDN (Sunehag et al., 2018). The run's steps are those of a team, whose `members` are the agents' own."""

import functools
from dataclasses import dataclass

import torch

from tests.textbook import dqn
from tests.textbook.replay import unrolled


@dataclass(kw_only=True)
class Settings(dqn.Settings):
    team_reward: str = "mean"

    def reward(self, step):
        rewards = [dqn.Settings.reward(self, member) for member in step.members.values()]
        return sum(rewards) / (len(rewards) if self.team_reward == "mean" else 1)


def goes_on(agent, step):
    """Whether what an agent saw after a joint step counts toward the team's value."""
    member = step.members.get(agent)
    return member and (not member.last or (step.last and not member.terminated))


def team_values(mix, agents, batch, online, target, groups, settings):
    now, ahead = torch.zeros((2, len(batch.steps), len(agents)), dtype=torch.float64).unbind()
    now, row = now.clone(), 0
    for sequence in batch.sequences:
        for agent, first in sequence[0].members.items():  # None joins later.
            online_q, target_q = (
                dqn.q_values(network, unrolled(network, first, settings, batch.published), settings)
                for network in (online, target)
            )
            for time, step in enumerate(sequence):
                if agent in step.members:
                    taken = torch.tensor([step.members[agent].choices])
                    now[row + time, agents.index(agent)] = dqn.worth(online_q[[time]], taken, groups)[0, 0]
                window = step.onward(settings.n_step)
                if goes_on(agent, window[-1]):
                    place, view = [time + len(window)], [window[-1].members[agent].after]
                    best = dqn.best_worth(online_q[place], target_q[place], view, groups, settings)
                    ahead[row + time, agents.index(agent)] = best[0, 0]
        row += len(sequence)
    return mix(online, now, batch.views), mix(target, ahead, batch.reached).detach()


def train(run, settings, online=None, mix=lambda network, values, views: values.sum(1, keepdim=True)):
    agents = list(run.steps[0].members)
    return dqn.train(run, settings, online, functools.partial(team_values, mix, agents))
