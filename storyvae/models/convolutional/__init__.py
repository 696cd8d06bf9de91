"""Hierarchical (Fan et al. 2018)."""
