PYTHON ?= python3
BIN := .venv/bin
# With no version, pip would fetch the CUDA build of PyTorch, which is several gigabytes.
TORCH := torch==2.13.0

.PHONY: demo test test-frameworks test-cluster test-slurm wheels lint check-wheel check-oldest bench clean

# The first run turns NaN and rotates its good checkpoints away. The second resumes from the one that the verdict names.
demo: .venv/.tool
	rm -rf build/demo
	$(BIN)/sidecar watch --keep-checkpoint build/demo/kept --report build/demo/report.json -- \
		$(BIN)/python examples/train.py --out build/demo/out --fail diverge --at 70
	$(BIN)/sidecar watch -- $(BIN)/python examples/train.py --out build/demo/out --resume \
		"$$($(BIN)/python -c 'import json; print(json.load(open("build/demo/report.json"))["resume_from"])')"

# Three at once even on two cores: most of these tests wait for a job.
test: .venv/.tests
	$(BIN)/pytest -n 3 --dist worksteal $(PYTEST_FLAGS)

test-frameworks: .venv/.tests .venv-keras/.ready .venv-paddle/.ready
	KERAS_PYTHON=.venv-keras/bin/python PADDLE_PYTHON=.venv-paddle/bin/python $(BIN)/pytest -m frameworks $(PYTEST_FLAGS)

test-cluster: .venv/.dev
	$(BIN)/pytest -m cluster tests/cluster $(PYTEST_FLAGS)

# Needs root: Slurm runs in namespaces of its own.
test-slurm: .venv/.tests
	tests/slurm/with-slurm $(BIN)/pytest -p no:cacheprovider -m slurm tests/slurm $(PYTEST_FLAGS)

# Lets the image be built, and so test-cluster be run, where there is no network.
wheels: .venv/.dev
	rm -rf build/wheels
	$(BIN)/pip wheel -q --wheel-dir build/wheels . hatchling patchelf
	rm build/wheels/training_sidecar-*

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check-wheel: .venv/.dev
	$(BIN)/python -m tests.check_install

# The same, with each dependency at the oldest version that pyproject.toml allows.
check-oldest: .venv/.dev
	$(BIN)/python -m tests.check_install --oldest

bench: .venv/.tests
	$(BIN)/python -m benchmarks $(BENCH_FLAGS)

clean:
	rm -rf .venv .venv-keras .venv-paddle build dist

.venv/.tool: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e .
	touch $@

.venv/.dev: .venv/.tool
	$(BIN)/pip install -q -e '.[dev]'
	touch $@

.venv/.tests: .venv/.dev
	$(BIN)/pip install -q $(TORCH) numpy tensorboard tqdm lightning transformers accelerate \
		wandb mlflow-skinny sqlalchemy alembic
	touch $@

.venv-keras/.ready:
	$(PYTHON) -m venv .venv-keras
	.venv-keras/bin/pip install -q tensorflow-cpu tensorboard
	touch $@

.venv-paddle/.ready:
	$(PYTHON) -m venv .venv-paddle
	.venv-paddle/bin/pip install -q paddlepaddle visualdl
	touch $@
