"""Replay: where a policy's steps wait between the collectors and the learner.

Each policy has a `table.Table`, which is made of four parts. The `store` holds the steps, one of the
`samplers` draws them, the `removers` take out those that are used up or too old, and one of the `limiters`
says which side must wait. An on-policy queue is the same table with other parts.

`batches` lays out the drawn steps for an algorithm, `spec` sizes a table, and `saving` writes it to disk.
`recorded` has the tables of a data set, and `hindsight` gives drawn steps other goals.
"""
