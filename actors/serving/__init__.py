"""Answers requests for actions over HTTP, for `repertory serve` and for a run with `env.external`."""
