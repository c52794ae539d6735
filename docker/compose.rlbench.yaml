# Your own CoppeliaSim 4.1, and a Python environment with PyRep and RLBench.
# That environment must hold its own interpreter, as conda's do: a virtualenv only links to the host's.
services:
  simd:
    volumes:
      - ${COPPELIASIM_ROOT:?set it to the folder of your CoppeliaSim}:/opt/CoppeliaSim:ro
      - ${RLBENCH_ENV:?set it to the folder of an environment with RLBench}:/opt/rlbench:ro
