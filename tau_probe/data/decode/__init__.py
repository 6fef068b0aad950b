"""One module for each library that decodes images. `data.images` chooses among them."""
