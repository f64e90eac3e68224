"""What the `seq2seq` and `transformer` recipes share: from one text to another."""
