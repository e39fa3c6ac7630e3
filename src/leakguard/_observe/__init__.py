"""Step 1: note who started what, holding only weak references."""
