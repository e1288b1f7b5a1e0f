"""`simeon.TorchTask`, and its parts. Only `private` needs the extra for differential privacy."""
