"""Reading and validating a config: `load.load_config` is the way in, `sections` lists the settings."""
