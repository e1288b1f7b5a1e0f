"""The `committee` mode: holders run the rule on Shamir shares, and no one party sees an update.

docs/protocols.md has the steps, and the argument for them.
"""
