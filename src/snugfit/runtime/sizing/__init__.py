"""How much memory an operator will take, known before it runs."""
