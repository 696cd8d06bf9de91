"""Writing stories with a trained model."""
