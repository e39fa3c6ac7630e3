"""Times the steps of each loop, and samples the long ones."""
