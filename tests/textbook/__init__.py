"""Each algorithm as its paper gives it, in plain PyTorch and float64, importing nothing of Repertory.

An algorithm here is a function of an `experience.Run` and its own `Settings`. It yields its network after
each update. The defaults are written out again, so that a change to one is noticed too.
"""
