"""Replay: a `table.Table` is a store, a sampler, a remover and a limiter."""
