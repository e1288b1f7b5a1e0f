"""Messages between parties, how they are delivered, and the state that a party keeps."""
