"""The row-sparse leaf, and what users do with ids and rows."""
