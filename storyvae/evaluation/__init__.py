"""Scoring systems, comparing them, and collecting human ratings."""
