"""Small environments that come with Repertory, by their `env.id`."""

SHIPPED = {
    "repertory/Kuhn-v0": "repertory.core.envs.shipped.kuhn:Kuhn",
    "repertory/Berth-v0": "repertory.core.envs.shipped.berth:Berth",
    "repertory/Meadow-v0": "repertory.core.envs.shipped.meadow:Meadow",
    "repertory/BitFlipping-v0": "repertory.core.envs.shipped.bits:BitFlipping",
}

# The ids that `env.vector: compiled` has a `BatchEnv` for.
COMPILED = {
    "CartPole-v1": "repertory.core.envs.shipped.compiled:CartPole",
    "Pendulum-v1": "repertory.core.envs.shipped.compiled:Pendulum",
    "repertory/Berth-v0": "repertory.core.envs.shipped.compiled:Berths",
}
