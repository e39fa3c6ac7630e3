"""One module for each kind of thing that can leak: how to see it start, and how to describe it."""
