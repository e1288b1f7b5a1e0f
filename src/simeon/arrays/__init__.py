"""What a model is made of, whether a reply matches it, and model files."""
