"""Episodes: users' tools, environments and agents, and the exact tokens of their conversations. No Ray."""
