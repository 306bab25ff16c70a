"""Episodes of several turns, with tools, an environment or an agent. Each is a tree with one reward."""
