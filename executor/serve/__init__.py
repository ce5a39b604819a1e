"""This package serves the HTTP APIs, and uses only the names that `executor` and `phases` export."""

from executor.serve.app import create_app

__all__ = ["create_app"]
