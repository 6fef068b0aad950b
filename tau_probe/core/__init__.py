"""What every other package builds on: Embeddings, errors, files, losses and metrics."""
