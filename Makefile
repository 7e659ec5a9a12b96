.PHONY: run stop test test-engines setup lint

BIN := .venv/bin

# Starts a local cluster under .run/, mounts it, and checks it with real files.
run: setup
	@scripts/run

# Unmounts and stops that cluster, keeping its data.
stop:
	@scripts/stop

# Extra arguments for pytest go in ARGS. Many tests mostly wait, so even two cores take three.
test: setup
	$(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder $(ARGS)

# The same suites, and those of outages, on PostgreSQL and FoundationDB; see docs/engines.md.
test-engines: setup
	@ls /usr/lib/postgresql/*/bin/initdb >/dev/null 2>&1 || command -v initdb >/dev/null || \
		scripts/install-packages postgresql
	$(BIN)/pytest -m engines --numprocesses 2 $(ARGS)

# Installs what is missing and builds .venv; quick when nothing has changed.
setup:
	@scripts/setup

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
