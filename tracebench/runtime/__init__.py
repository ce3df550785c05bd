"""Subprocesses, process trees, temporary directories, secret masking and the event recorder."""
