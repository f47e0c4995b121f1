"""Where keys and values live: the tree of shared prefixes, the pool of slots, and the memory budget."""
