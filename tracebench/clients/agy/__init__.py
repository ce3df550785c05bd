"""The Antigravity client."""
