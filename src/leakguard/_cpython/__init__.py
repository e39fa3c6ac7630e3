"""What several features need of CPython, uvloop and trio, their private names included."""
