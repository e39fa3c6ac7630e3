"""Step 3: records, entries and a date go in, and a verdict comes out."""
