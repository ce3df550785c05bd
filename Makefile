PYTHON ?= python3
BIN := .venv/bin
NODE_PACKAGES := @google/gemini-cli@0.72.0 opencode-ai@1.19.6 @modelcontextprotocol/server-memory@2026.8.31 \
	@modelcontextprotocol/server-everything@2026.8.31

.PHONY: demo test test-installs test-llama lint bench generate fixtures

# The search path holds no client of yours, so the demo takes the bundled one.
demo: .venv/.demo
	PATH="$(CURDIR)/$(BIN):$(CURDIR)/.venv/tools:/usr/bin:/bin" $(BIN)/tracebench demo

test: .venv/.test .venv/.node .venv/.actionlint
	$(BIN)/pytest -q -n auto --dist worksteal

test-installs: .venv/.test
	$(BIN)/pytest -q -n 2 tests/installs.py

# The live tier against llama.cpp's server. GGUF is the path of a chat model. It needs micromamba.
test-llama: .venv/.test .venv/.node .venv/.llama
	LLAMA_SERVER=$(CURDIR)/.venv/llama/bin/llama-server GGUF="$(GGUF)" $(BIN)/pytest -q tests/llama.py

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# docs/performance.md says what it measures. BENCH names parts of it, or a seed: BENCH='regrade --seed 7'.
bench: .venv/.test .venv/.node .venv/.peers .venv/.proxies
	$(BIN)/python -m tests.benchmarks.speed $(BENCH)

# schemas/ and docs/commands.md.
generate: .venv/.test
	$(BIN)/python -m tests.generate

# Records fixtures/trajectories afresh, with the real clients in rehearsal.
fixtures: .venv/.test .venv/.node
	$(BIN)/python -m tests.record_fixtures

$(BIN)/python:
	$(PYTHON) -m venv .venv
	mkdir -p .venv/tools
	ln -sf "$$(command -v git)" .venv/tools/git

.venv/.demo: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[claude]'
	touch $@

.venv/.test: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[test]'
	touch $@

# Without Node.js 26, the tests of Gemini, OpenCode and of the reference MCP servers are skipped.
.venv/.node: Makefile | $(BIN)/python
	if command -v npm >/dev/null; then \
		npm install --prefix .venv/node --silent --no-audit --no-fund $(NODE_PACKAGES) && \
		ln -sf "$$(command -v node)" .venv/tools/node && touch $@; \
	fi

# Without micromamba, the check of the workflow that `init --ci` writes is skipped.
.venv/.actionlint: | $(BIN)/python
	if command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --prefix $(CURDIR)/.venv/actionlint --channel conda-forge actionlint shellcheck && \
		touch $@; \
	fi

.venv/.llama: | $(BIN)/python
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv/llama --channel conda-forge 'llama.cpp=*=cpu*'
	touch $@

.venv/.peers: | $(BIN)/python
	$(PYTHON) -m venv .venv/peers
	.venv/peers/bin/pip install --quiet inspect-ai==0.3.299 pandas pyarrow agent-vcr==0.1.0
	touch $@

.venv/.proxies: | $(BIN)/python
	$(PYTHON) -m venv .venv/proxies
	.venv/proxies/bin/pip install --quiet claude-tap==0.1.146 mitmproxy==12.3.2
	touch $@
