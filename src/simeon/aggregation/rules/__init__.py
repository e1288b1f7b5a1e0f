"""The rules' maths. `simeon.rules` has the names for users."""
