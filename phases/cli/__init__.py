"""These commands need no torch. `executor.cli` adds the engine's to them."""
