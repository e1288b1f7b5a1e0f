"""Play every party of one round in this process, to check a mode's result and its cost."""
