"""Devices, hosts and the settings of the process."""
