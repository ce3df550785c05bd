"""A small agent with a shell tool that uses Chat Completions. Its arguments are a model and a prompt."""

import json
import os
import subprocess
import sys
from urllib.request import Request, urlopen

model, prompt = sys.argv[1:]
url = os.environ.get("OPENAI_BASE_URL", "https://api.openai.com/v1") + "/chat/completions"
headers = {"Authorization": f"Bearer {os.environ.get('OPENAI_API_KEY')}", "Content-Type": "application/json"}
parameters = {"type": "object", "properties": {"command": {"type": "string"}}}
tools = [{"type": "function", "function": {"name": "bash", "parameters": parameters}}]
messages = [{"role": "user", "content": prompt}]
while True:
    body = {"model": model, "messages": messages, "tools": tools, "max_tokens": 16}
    with urlopen(Request(url, json.dumps(body).encode(), headers)) as response:
        message = json.load(response)["choices"][0]["message"]
    if not message.get("tool_calls"):
        print(message["content"])
        break
    messages.append(message)
    for call in message["tool_calls"]:
        output = subprocess.getoutput(json.loads(call["function"]["arguments"])["command"])
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": output})
