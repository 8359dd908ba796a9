"""Data sets of recorded episodes, which are read and written in Minari's format through its own library."""
