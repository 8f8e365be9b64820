"""A kernel's inputs, the outputs that it should give, and how far it may be from them."""
