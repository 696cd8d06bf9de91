"""Looking inside a trained model: its likelihoods, its latents and its attention."""
