"""Every private name of CPython, uvloop, trio, anyio and pytest that leakguard uses."""
