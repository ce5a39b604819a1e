"""A host gives the loop these settings and options, and gets these results back."""
