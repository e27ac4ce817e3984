"""Training, evaluation and checkpoints. The settings import without torch."""
