"""Ready tasks, and the loading of users' own: PyTorch, tables and the built-in classifiers."""
