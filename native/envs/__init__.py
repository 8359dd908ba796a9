"""The compiled environments. `repertory.core.envs.shipped.compiled` gives them their spaces and seeds."""
