"""The Gemini CLI client."""
