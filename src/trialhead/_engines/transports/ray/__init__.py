"""Reaches an agent through a Ray actor on its node, the relay.

The relay runs in the node's plain Python. The agent and its workers run with the user's start command.
"""
