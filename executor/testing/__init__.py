"""Tools for holding a back end against another."""
