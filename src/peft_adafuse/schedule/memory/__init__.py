"""Who holds which part of the cache, and which prefixes it keeps."""
