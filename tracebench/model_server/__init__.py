"""The loopback endpoint that a client uses as its model provider."""
