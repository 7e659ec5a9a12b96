.PHONY: run stop test test-engines test-workloads test-rdma cluster test-cluster bench bench-growth setup lint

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

# Dataloaders, checkpoints, the KV cache and fsspec, with PyTorch and other real libraries.
test-workloads: setup
	@scripts/setup-workloads
	.venv-workloads/bin/python -m pytest tests/workloads --numprocesses 2 --dist loadfile $(ARGS)

# The RDMA transport, in a virtual machine with Soft-RoCE; see docs/rdma.md.
test-rdma: setup
	@scripts/test-rdma $(ARGS)

# Builds the image and starts the docker-compose cluster; see docs/docker.md.
cluster:
	@scripts/cluster

# Starts a compose cluster of its own, tests it across containers, and removes it.
test-cluster: setup
	@scripts/test-cluster $(ARGS)

# Measures emberfs beside its peers; see docs/performance.md. Only a run without ARGS goes to docs/.
bench: setup
	@scripts/bench compare $(or $(ARGS),--output docs/bench --page docs/performance.md)

# Measures it at ten times the files, data and clients, and on more and more storage nodes.
bench-growth: setup
	@scripts/bench growth $(ARGS)

# Installs what is missing and builds .venv; quick when nothing has changed.
setup:
	@scripts/setup

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
