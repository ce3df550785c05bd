"""The server side of each provider protocol: decodes a request for the scripted model, and encodes its reply."""
