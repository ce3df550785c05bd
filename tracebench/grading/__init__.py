"""Grading with I/O: the cache, its fingerprint, custom graders, the process pool and regrading."""
