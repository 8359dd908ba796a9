"""Networks, on two backends that share one layout of weights: `native` and PyTorch."""
