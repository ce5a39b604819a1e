"""A scheduler that wastes time or pages still gives the right output, so models say what it should do.

They read the scheduler's plain data and its estimates, and call none of its code.
"""
