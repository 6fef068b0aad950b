"""The file formats of labelling tools."""
