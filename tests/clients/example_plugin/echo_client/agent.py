"""A fake agent. It reads a prompt from stdin, creates a file, and prints two JSON lines."""

import json
import sys
import uuid
from pathlib import Path

session_id = sys.argv[1] if len(sys.argv) > 1 else str(uuid.uuid4())
prompt = sys.stdin.buffer.read().decode()
print(json.dumps({"type": "start", "session_id": session_id, "prompt": prompt}))
Path("made.txt").write_text("made\n")
print(json.dumps({"type": "result", "answer": "A fact.", "usage": {"input_tokens": 100, "output_tokens": 7}}))
