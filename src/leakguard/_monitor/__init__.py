"""Watches a live service.

`starts` counts each start, and `census` what is alive. `sampler` turns that into sites with verdicts, with the help of
`growth`, `kinship`, `proofs`, `waits`, `containers` and `heartbeat`. `monitoring` runs it all on threads. `endpoint`
serves the result to `ps` and to the metrics in `series`.
"""
