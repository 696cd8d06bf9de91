"""Launchers. Those in Python run from a clone, as in `python -m launch.reproduce`."""
