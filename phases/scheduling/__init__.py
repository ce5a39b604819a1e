"""These routines take one request in, commit its tokens and share its pages."""
