"""What a person reads: wording, tables, progress bars and plots."""
