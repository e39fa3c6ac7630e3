"""Step 2: wait out the grace, and freeze the survivors into a record. No live object passes this step."""
