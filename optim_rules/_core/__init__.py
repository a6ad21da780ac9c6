"""What a rule is, and its pure step on one row."""
