"""`python -m bench.inference`: observers ask one agent for actions, on our transport or on PyTorch RPC."""
