"""Scores as plain functions of tokens and arrays. No JAX, and no files."""
