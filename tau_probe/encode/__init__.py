"""Images to Embeddings, through the cache, in bounded memory."""
