"""A probe as one graph that runs without this package."""
