"""The ways in: the pytest plugin, the Python API and the command line. Each is a thin layer on one core."""
