"""`bench`: step time against peak memory on reference models, for snugfit and its peers."""
