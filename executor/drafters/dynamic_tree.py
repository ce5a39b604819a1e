"""Grows drafts by path probability."""
