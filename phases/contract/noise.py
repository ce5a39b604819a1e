"""Under the `seed-stream` rule, noise is a function of seed, position and token id. No counter advances."""

_MASK = 2**64 - 1


def _mix(value: int) -> int:
    """Apply SplitMix64's output function."""
    value = (value + 0x9E3779B97F4A7C15) & _MASK
    value = ((value ^ value >> 30) * 0xBF58476D1CE4E5B9) & _MASK
    value = ((value ^ value >> 27) * 0x94D049BB133111EB) & _MASK
    return value ^ value >> 31


def noise_key(seed: int, position: int) -> int:
    """Return a signed 64-bit key for drawing the token at `position`, counted from the prompt's start."""
    key = _mix(_mix(int(seed) & _MASK) ^ position)
    return key - (key >> 63 << 64)
