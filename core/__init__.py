"""What is learned: configs, environments, models, algorithms, replay and checkpoints."""
