"""Judging a pool as a whole: what is new in it, and what has only changed its look."""
