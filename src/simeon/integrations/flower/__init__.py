"""The Flower strategies, and messages over a Flower grid. `simeon.flower` has the names for users."""
