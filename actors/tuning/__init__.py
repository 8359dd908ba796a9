"""`repertory tune`: a search over settings, with Optuna choosing the trials and pruning poor ones."""
