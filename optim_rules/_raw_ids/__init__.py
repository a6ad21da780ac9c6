"""Raw 64-bit ids: rows for them, and keeping a server's copy of those rows current."""
