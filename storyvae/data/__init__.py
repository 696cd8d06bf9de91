"""From users' files to batches of word ids."""
