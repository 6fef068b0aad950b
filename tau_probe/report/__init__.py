"""Single-file offline HTML reports."""
