"""Reading and writing tables, and the image paths in them."""
