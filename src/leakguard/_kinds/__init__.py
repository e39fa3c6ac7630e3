"""One module for each name in `_model.KINDS`. Its `kinds(session)` makes what watches that kind."""
