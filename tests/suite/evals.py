"""A plugin and its evals, as their authors write them."""

SKILL = "---\nname: ports\ndescription: Knows the ports of each environment.\n---\nStaging uses 8443.\n"
PLUGIN_FILES = {".claude-plugin/plugin.json": {"name": "network"}, "skills/ports/SKILL.md": SKILL}


def create_case(*graders, **keys):
    """Return the content of a case.yaml. JSON is valid YAML."""
    graders = graders or [{"name": "port", "type": "regex", "pattern": "8443"}]
    return {"schema_version": "1.1", "name": "port", "execution": {"prompt": "Which port?"}, "graders": graders} | keys
