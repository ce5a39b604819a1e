"""Each module holds quantised weights as one kind of checkpoint stores them."""
