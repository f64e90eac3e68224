"""`Budget` and what it stands on. docs/architecture.md gives the reading order."""
