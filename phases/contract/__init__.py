"""The loop and an executor share these terms for kernels, reports, padding and noise."""
