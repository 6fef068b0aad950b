"""Active learning: strategies, queries, and labels on their way out and back."""
