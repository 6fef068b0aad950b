"""Supervised contrastive active learning: train, query, add labels, repeat."""
