"""This package measures, stores and shows benchmarks. Showing saved reports does not load torch."""
