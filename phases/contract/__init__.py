"""The loop and an executor share these definitions of kernels, reports, padding and noise."""
