"""Carrying out a plan, and the transformations that users hold."""
