"""One module for each library that decodes images. `images` chooses among them."""
