"""The writer, its loss and its folder on disk."""
