"""What runs as a web server: the scoring service, and the labelling page."""
