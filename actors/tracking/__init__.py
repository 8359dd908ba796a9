"""Sends a run's config, metrics, videos and best checkpoint to the trackers in `metrics.loggers`."""
