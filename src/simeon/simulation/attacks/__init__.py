"""What malicious sites do. `simeon.attacks` has the names for users."""
