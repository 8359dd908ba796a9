"""`cluster.mode: ray`: Ray places a head and its `attach` groups. No training data passes through it."""
