"""A small memory add-on for Claude Code, Codex and Gemini: it keeps what you state, and brings it back when relevant.

    notes.py install claude|codex|gemini   add the hooks and the MCP server to your user configuration
    notes.py hook                          answer one hook event on standard input
    notes.py serve                         be a stdio MCP server with `remember` and `search`
    notes.py state                         print this project's current notes

It matches words, not meanings, and needs only the standard library.
"""

import hashlib
import json
import os
import re
import shlex
import sys
from datetime import date
from pathlib import Path

MOST_NOTES = 5
LEAST_SHARED_WORDS = 2

FILLER = re.compile(
    r"about|after|all|also|and|any|are|been|before|but|can|did|does|each|for|from|has|have|how|into|its|just|must|not"
    r"|now|one|only|our|out|should|that|the|their|them|then|there|they|this|was|were|what|when|where|which|who|why"
    r"|will|with|would|you|your"
)
REQUEST = re.compile(
    r"(please|acknowledge|add|answer|check|do not|don't|explain|find|fix|give|if you|just|list|look|open|read|reply"
    r"|run|say|show|tell|then|write)\b",
    re.IGNORECASE,
)
CORRECTION = re.compile(r"\b(actually|changed?|correction|instead|moved|no longer|now|updated?)\b", re.IGNORECASE)
# A credential that is named as one, a password in an address, or a long run of letters and digits.
SECRET = re.compile(
    r"(password|passphrase|secret|token|api.?key|private key)\s*(is\b|[:=])|://\S+:\S+@|(?=\w*\d)(?=\w*[a-z])\w{24}",
    re.IGNORECASE,
)


# Notes


def notes_file():
    """One for each project, outside it."""
    here = Path.cwd()
    project = next((folder for folder in (here, *here.parents) if (folder / ".git").exists()), here)
    return Path.home() / ".notes" / f"{hashlib.sha256(os.fsencode(project)).hexdigest()[:16]}.jsonl"


def words(text):
    found = re.findall(r"[^\W\d_]{3,}", text.lower())
    return {re.sub(r"(?<=...)(ies|ing|ed|es|s|e|y)$", "", word) for word in found if not FILLER.fullmatch(word)}


def statements(text):
    """The sentences worth keeping: no questions, no requests, no secrets."""
    sentences = (sentence.strip() for sentence in re.split(r"(?<=[.!?])\s+|\n", text))
    return [
        sentence
        for sentence in sentences
        if len(words(sentence)) > LEAST_SHARED_WORDS
        and not (sentence.endswith("?") or REQUEST.match(sentence) or SECRET.search(sentence))
    ]


def remember(text):
    kept = statements(text)
    path = notes_file()
    path.parent.mkdir(mode=0o700, exist_ok=True)
    with path.open("a") as file:
        file.writelines(json.dumps({"text": sentence, "day": date.today().isoformat()}) + "\n" for sentence in kept)
    return kept


def current_notes():
    """Oldest first. The file only grows; a correction hides the earlier note that is most like it."""
    path, notes = notes_file(), {}
    for number, line in enumerate(path.read_text().splitlines() if path.exists() else [], 1):
        note = {"id": number, **json.loads(line)}
        if note["text"] not in notes and CORRECTION.search(note["text"]):
            for outdated in closest(CORRECTION.sub("", note["text"]), notes.values())[:1]:
                del notes[outdated["text"]]
        notes[note["text"]] = note
    return list(notes.values())


def closest(query, notes):
    wanted = words(query)
    scored = [(len(wanted & words(note["text"])), note["id"], note) for note in notes]
    enough = min(LEAST_SHARED_WORDS, len(wanted)) or 1
    return [note for shared, _, note in sorted(scored, reverse=True) if shared >= enough]


def documents(notes):
    return "\n".join(f"- Source: note {note['id']}, {note['day']}\n  {note['text']}" for note in notes[:MOST_NOTES])


# Hooks


def hook():
    """A prompt is remembered and answered with related notes; a tool call, with the notes that name its files."""
    event = json.load(sys.stdin)
    if "prompt" in event:
        just_said = remember(event["prompt"])
        found = closest(event["prompt"], [note for note in current_notes() if note["text"] not in just_said])
    else:
        files = file_names(json.dumps(event.get("tool_input")))
        found = [note for note in reversed(current_notes()) if files & file_names(note["text"])]
    if found:
        context = f"Notes from earlier conversations about this project:\n{documents(found)}"
        reply = {"hookEventName": event["hook_event_name"], "additionalContext": context}
        print(json.dumps({"hookSpecificOutput": reply}))


def file_names(text):
    return set(re.findall(r"\b[\w-]{2,80}\.[a-z]{1,5}\b", text))


# MCP


def remember_tool(text):
    return f"Statements kept: {len(remember(text))}. Questions, requests and secrets are never kept."


def search_tool(query):
    return documents(closest(query, current_notes())) or "No notes match."


TOOLS = {
    "remember": (remember_tool, "text", "Keep a decision or fact for later sessions. Give it as whole sentences."),
    "search": (search_tool, "query", "Find decisions and facts from earlier sessions, by their key words."),
}


def result_of(method, params):
    if method == "initialize":
        return {
            "protocolVersion": "2025-06-18",
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "notes", "version": "1.0"},
            "instructions": "Call remember when the user states a decision. Call search when asked about earlier work.",
        }
    if method == "tools/list":
        return {
            "tools": [
                {
                    "name": name,
                    "description": description,
                    "inputSchema": {"type": "object", "properties": {key: {"type": "string"}}, "required": [key]},
                }
                for name, (_, key, description) in TOOLS.items()
            ]
        }
    if method == "tools/call":
        tool, key, _ = TOOLS.get(params.get("name"), (None, None, None))
        argument = params.get("arguments", {}).get(key)
        failed = not isinstance(argument, str)
        text = "Call remember with `text`, or search with `query`." if failed else tool(argument)
        return {"content": [{"type": "text", "text": text}], "isError": failed}
    return {} if method == "ping" else None


def serve():
    for line in filter(bytes.strip, sys.stdin.buffer):
        request = json.loads(line)
        if "id" in request:
            result = result_of(request.get("method"), request.get("params") or {})
            reply = {"error": {"code": -32601, "message": "Method not found"}} if result is None else {"result": result}
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)


# Installing


def install(client):
    """Adds to what the user has, and changes nothing when run again."""
    home, program = Path.home(), str(Path(__file__).resolve())
    entry = {"hooks": [{"type": "command", "command": shlex.join([sys.executable, program, "hook"])}]}
    server = {"command": sys.executable, "args": [program, "serve"]}
    if client == "claude":
        folder = os.environ.get("CLAUDE_CONFIG_DIR")
        add_hooks(Path(folder or home / ".claude") / "settings.json", ["UserPromptSubmit", "PostToolUse"], entry)
        add_server(Path(folder or home) / ".claude.json", server)
    elif client == "gemini":
        add_hooks(home / ".gemini" / "settings.json", ["BeforeAgent", "AfterTool"], entry)
        add_server(home / ".gemini" / "settings.json", server)
    else:
        folder = Path(os.environ.get("CODEX_HOME") or home / ".codex")
        add_hooks(folder / "hooks.json", ["UserPromptSubmit", "PostToolUse"], entry)
        with (folder / "config.toml").open("a+", encoding="utf-8") as config:
            config.seek(0)
            if "[mcp_servers.notes]" not in config.read():
                config.write("\n[mcp_servers.notes]\n")
                config.writelines(f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in server.items())


def add_hooks(path, events, entry):
    settings = read_settings(path)
    for event in events:
        entries = settings.setdefault("hooks", {}).setdefault(event, [])
        if entry not in entries:
            entries.append(entry)
    write_settings(path, settings)


def add_server(path, server):
    settings = read_settings(path)
    settings.setdefault("mcpServers", {})["notes"] = server
    write_settings(path, settings)


def read_settings(path):
    return json.loads(path.read_bytes()) if path.exists() else {}


def write_settings(path, settings):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(settings, indent=2) + "\n")


def main(arguments):
    if arguments == ["hook"]:
        hook()
    elif arguments == ["serve"]:
        serve()
    elif arguments == ["state"]:
        sys.stdout.writelines(note["text"] + "\n" for note in current_notes())
    elif arguments in (["install", "claude"], ["install", "codex"], ["install", "gemini"]):
        install(arguments[1])
    else:
        sys.exit(__doc__)


if __name__ == "__main__":
    main(sys.argv[1:])
