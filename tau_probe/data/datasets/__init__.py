"""Images held in memory or in a library's data set, and public data sets."""
