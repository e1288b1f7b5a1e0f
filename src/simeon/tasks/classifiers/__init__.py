"""The built-in classifiers: their data, networks and fast trainers. Only `settings` needs no torch."""
