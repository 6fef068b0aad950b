"""Scoring and embedding on Ray Data, a shard at a time."""
