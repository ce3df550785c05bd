"""Recording of one run: its plan, work tree, environment, phases and validators."""
