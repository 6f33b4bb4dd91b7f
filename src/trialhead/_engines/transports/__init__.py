"""Transports start the agent on a node, and carry its frames. See `protocol.Transport`."""
