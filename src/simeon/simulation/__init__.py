"""A whole federation in one process, with attackers; and sweeps of many."""
