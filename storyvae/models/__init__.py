"""The families of networks, their shared parts, and the loss."""
