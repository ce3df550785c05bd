"""The append-only log: event types, the SQLite store, the hash chain and migrations."""
