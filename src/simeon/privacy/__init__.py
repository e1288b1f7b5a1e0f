"""Who tells whom what in a round: parties, their driver, and one protocol for each privacy mode."""
