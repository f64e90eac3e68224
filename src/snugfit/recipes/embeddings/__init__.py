"""Word vectors by window ranking, as in Polyglot."""
