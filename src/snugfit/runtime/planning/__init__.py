"""Plans steps that repeat. A plan only advises the pool, so a wrong one costs time and nothing else."""
