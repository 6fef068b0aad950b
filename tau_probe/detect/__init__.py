"""From Embeddings to Scores: the Detector, its scorers, p-values and drift."""
