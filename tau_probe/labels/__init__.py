"""Sending a batch to a labelling tool, and taking the labels back."""
