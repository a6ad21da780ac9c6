"""What a step will do to each leaf, decided from types alone and held as plain data."""
