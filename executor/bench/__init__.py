"""What `specphase bench` measures, stores and shows. Showing saved reports does not load torch."""
