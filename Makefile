.PHONY: run stop test setup lint

BIN := .venv/bin

# Starts a local cluster under .run/, mounts it, and checks it with real files.
run: setup
	@scripts/run

# Unmounts and stops that cluster, keeping its data.
stop:
	@scripts/stop

# Extra arguments for pytest go in ARGS. Many tests mostly wait, so even two cores take three.
test: setup
	$(BIN)/pytest --numprocesses 3 --dist loadfile $(ARGS)

# Installs what is missing and builds .venv; quick when nothing has changed.
setup:
	@scripts/setup

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
