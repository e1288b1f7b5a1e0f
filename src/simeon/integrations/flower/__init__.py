"""The Flower strategies, and a transport over a Flower grid. Users import from `simeon.flower`."""
