"""What repeats from step to step: where steps end, what to drop, and what each backward allocates."""
