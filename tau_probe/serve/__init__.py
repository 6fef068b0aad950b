"""What runs as a web server."""
