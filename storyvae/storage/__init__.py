"""What is kept on disk: versioned records, checkpoints, workdirs and exported models."""
