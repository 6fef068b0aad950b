"""Finding what is wrong with a labelled set: wrong labels, strays, copies and leaks."""
