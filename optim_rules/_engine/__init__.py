"""A rule on a checked tree."""
