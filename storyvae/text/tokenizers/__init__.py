"""Text to a model's token ids, and back."""
