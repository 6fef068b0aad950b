"""One `Network` for each library that a backbone can come from."""
