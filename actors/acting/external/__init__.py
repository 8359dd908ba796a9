"""The collector of a run with `env.external`, whose episodes are driven by clients."""
