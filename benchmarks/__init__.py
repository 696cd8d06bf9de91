"""Measurements, kept out of the tests because they take time or depend on it."""
