"""The `homomorphic` mode: the coordinator adds ciphertexts, and a key holder decrypts only their sum.

The scheme is BFV, which is exact, so a decryption shows nothing of the key. Keys are fresh each round.
"""
