"""Devices, hosts and checkpoints."""
