PYTHON ?= python3
BIN := .venv/bin
UV := $(BIN)/uv
# Any CPU build will do. To choose one, set TORCH and pip's own index variables.
TORCH ?= torch==2.13.0
# Tests start hundreds of processes, and each would compile its imports anew.
unexport PYTHONDONTWRITEBYTECODE
GENERATE = .venvs/protoc/bin/python -m grpc_tools.protoc -Isimd_client/wire=proto proto/simd.proto

.PHONY: reference demo quick quick-tests test lint proto bench fuzz proof proof-gpu setup packages

demo: .venv/installed
	scripts/install-packages demo
	$(BIN)/simd demo

# The tests that need no process.
QUICK := $(addprefix tests/,client/core client/wire worker/test_written_files.py \
	client/test_untrusted_files.py client/placement/test_shares.py client/placement/test_ray_options.py config fuzz \
	launchers/rlbench/test_config.py launchers/webots/test_settings.py supervision/test_policy.py worker/test_inbox.py)

quick:
	$(MAKE) --jobs=2 --output-sync --no-print-directory lint quick-tests

quick-tests: .venv/dev-installed
	$(BIN)/pytest -q $(QUICK) $(ARGS)

# In their own order, since xdist would start the long files of few tests last.
test:
	$(MAKE) --jobs=2 --output-sync --no-print-directory setup lint
	$(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder -m "not proof" $(ARGS)

lint: .venv/dev-installed .venvs/protoc/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	rm -rf .venvs/protoc/out && mkdir .venvs/protoc/out
	$(GENERATE) --python_out=.venvs/protoc/out --pyi_out=.venvs/protoc/out
	for file in .venvs/protoc/out/simd_client/wire/*; do diff $$file clients/simd_client/wire || exit 1; done

reference: .venv/dev-installed
	$(BIN)/python scripts/write-reference

proto: .venvs/protoc/installed
	$(GENERATE) --python_out=clients --pyi_out=clients

bench: .venv/dev-installed .venvs/trainers-installed .venvs/batched-installed .venvs/lerobot-installed
	scripts/install-packages demo
	$(UV) pip install --quiet --python $(BIN)/python --group bench
	$(BIN)/python -m benchmarks.speed $(ARGS)

fuzz: .venv/dev-installed
	$(UV) pip install --quiet --python $(BIN)/python --group fuzz
	$(BIN)/python -m tests.fuzz $(ARGS)

proof: setup .venvs/trainers-installed .venvs/gazebo-installed .venvs/batched-installed \
		.venvs/lerobot-installed .venvs/maniskill-installed .venvs/third-party-installed
	$(BIN)/pytest $(addsuffix /proof.py,$(addprefix tests/,client client/batched client/evaluation launchers/programs trainers worker/carrying)) \
		tests/client/batched/proof_maniskill.py $(ARGS)
	$(BIN)/pytest -m proof $(ARGS)
	EXAMPLES=20 $(BIN)/pytest tests/client/test_against_a_local_env.py $(ARGS)

proof-gpu: .venv/installed
	scripts/install-packages demo
	$(BIN)/python -m tests.gpu $(ARGS)

# Workers run a copy of simd's code, so what they compile themselves goes with their daemon.
setup: .venv/compiled packages .venvs/installed
	$(BIN)/python -m compileall -q simd/worker clients/simd_client

packages: | $(UV)
	scripts/install-packages test

$(UV):
	scripts/install-packages venv
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/installed: pyproject.toml | $(UV)
	$(BIN)/pip install --quiet --editable '.[mujoco]'
	touch $@

.venv/dev-installed: pyproject.toml | $(UV)
	$(BIN)/pip install --quiet --no-compile $(TORCH)
	$(UV) pip install --quiet --python $(BIN)/python --editable . --group dev
	touch $@ .venv/installed

# Once, and not in each of pytest's processes. The run itself reports any error.
.venv/compiled: .venv/dev-installed
	-$(BIN)/pytest --collect-only >/dev/null
	touch $@

# One old generator, whose code loads on protobuf 3.20 and on the newest.
.venvs/protoc/installed: | $(UV)
	scripts/make-venv 3.8 .venvs/protoc grpcio-tools==1.62.3 'setuptools<80'
	touch $@

# The other people's virtualenvs that tests run workers and clients in. They wait for the generator's,
# because both may have to install Python 3.8.
.venvs/installed: Makefile pyproject.toml | .venvs/protoc/installed
	scripts/make-venv 3.8 .venvs/old gymnasium==0.29.1 protobuf==3.20.0 grpcio cloudpickle==3.0.0 tqdm
	scripts/make-venv 3.8 .venvs/gym gym==0.26.2 protobuf
	scripts/make-venv 3.10 .venvs/lowest --resolution lowest-direct -r pyproject.toml --extra mujoco --extra classic-control
	$(UV) pip install --quiet --python $(BIN)/python --target .venvs/lowest-sb3 --no-deps stable-baselines3==2.4.0
	scripts/make-conda-env 3.14 .venvs/conda -r pyproject.toml --extra mujoco --extra classic-control
	scripts/make-venv $(BIN)/python .venvs/fetch gymnasium-robotics==1.4.2 mujoco==3.11.0 protobuf
	touch $@

# Each of these needs another MuJoCo.
.venvs/trainers-installed: Makefile pyproject.toml | $(UV)
	scripts/make-venv $(BIN)/python .venvs/metaworld --editable . metaworld==3.1.2
	scripts/make-venv $(BIN)/python .venvs/robosuite --editable . robosuite==1.5.2 mujoco==3.9.0 h5py
	scripts/make-venv $(BIN)/python .venvs/torch --editable '.[classic-control]' pip gymnasium-robotics==1.4.2 mujoco==3.11.0
	.venvs/torch/bin/pip install --quiet $(TORCH)
	$(UV) pip install --quiet --python .venvs/torch/bin/python rl-zoo3==2.9.2 torchrl==0.15.0
	touch $@

# Several GB, since on Python 3.12 PyTorch is the CUDA build. openpi's client pins an older NumPy than LeRobot's.
.venvs/lerobot-installed: Makefile pyproject.toml | $(UV)
	scripts/make-venv 3.12 .venvs/lerobot --editable . 'lerobot[pusht,aloha,diffusion,evaluation]==0.7.1' \
		torchvision==0.28.0 'minari[create,hdf5]' dm-tree msgpack websockets
	$(UV) pip install --quiet --python .venvs/lerobot/bin/python --no-deps openpi-client==0.1.2
	touch $@

.venvs/batched-installed: Makefile | $(UV)
	scripts/make-venv $(BIN)/python .venvs/batched envpool 'gymnasium[jax]' playground==0.2.0 protobuf grpcio cloudpickle
	touch $@

.venvs/third-party-installed: Makefile | $(UV)
	scripts/make-venv $(BIN)/python .venvs/third-party protobuf cloudpickle box2d==2.3.10 panda-gym==3.0.7 \
		highway-env==1.12.2 vizdoom==1.3.3 sumo-rl==1.4.5 eclipse-sumo minigrid==3.4.0 gym-pusht==0.1.8 'pymunk<7'
	touch $@

# ManiSkill needs Vulkan even for states, and fails on Debian's software driver.
.venvs/maniskill-installed: Makefile | $(UV)
	scripts/make-venv $(BIN)/python .venvs/maniskill pip protobuf cloudpickle
	.venvs/maniskill/bin/pip install --quiet $(TORCH)
	$(UV) pip install --quiet --python .venvs/maniskill/bin/python mani-skill==3.0.1
	CONDA_PACKAGES=mesa-lavapipe scripts/make-conda-env 3.11 .venvs/lavapipe pip
	touch $@

# 3 GB, under the Apache License. Without micromamba or conda it is left out, and its tests are skipped.
.venvs/gazebo-installed: | $(UV)
	CONDA_PACKAGES='gz-sim=10.1.0 gz-tools gz-transport-python gz-msgs-python' scripts/make-conda-env 3.11 .venvs/gazebo gymnasium
	touch $@
