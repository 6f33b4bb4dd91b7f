"""The engine for a Ray cluster. Ray Core places, carries bytes, scales and detects failures.

    driver: engine -> link  ~~ Ray ~~  relay (an actor) -> host -> template -> workers

The relay runs in the node's plain Python. All that follows it runs with the user's start command.
"""
