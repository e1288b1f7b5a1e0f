"""Combine clients' updates: the rules, the evidence that they ask for, and the Aggregator."""
