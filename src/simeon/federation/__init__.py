"""The round loop, and what it keeps: the record and the checkpoint."""
