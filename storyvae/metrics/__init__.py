"""Scores computed from tokens. No JAX."""
