"""These commands need no torch. `executor.cli` adds them to `specphase`."""
