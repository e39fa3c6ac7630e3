"""Notes who starts what, holding only weak references."""
