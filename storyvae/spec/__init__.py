"""Frozen settings. A `ConfigDict` becomes these at the edge, and nothing below sees it."""

from storyvae.spec.decoding import DECODINGS as DECODINGS  # Users' copies of presets.py import it.
