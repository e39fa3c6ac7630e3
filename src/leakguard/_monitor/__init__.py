"""Watches a running service: samples, verdicts, and the endpoint that `leakguard ps` reads."""
