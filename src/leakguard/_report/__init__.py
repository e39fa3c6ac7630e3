"""Step 4: render a verdict. Nothing here decides anything."""
