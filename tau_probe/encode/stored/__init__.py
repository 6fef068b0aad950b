"""Embeddings that were computed earlier: in memory, in .npz or in Parquet."""
