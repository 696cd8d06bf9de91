"""Frozen settings. A `ConfigDict` becomes these at the edge, and nothing below sees it."""
