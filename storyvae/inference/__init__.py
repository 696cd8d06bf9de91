"""Using a trained model: writing stories, scoring them, and looking inside it."""
