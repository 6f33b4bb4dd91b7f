"""Workers on other machines. An agent on each node runs the fork launcher there.

driver: launcher -> client  ~~ a transport ~~  node: agent (`main`) -> template -> workers
"""
