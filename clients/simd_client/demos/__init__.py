"""RLBench's demonstrations: `collect` records them in parallel into a folder, and `load` reads it."""

from simd_client.demos.collector import DemosIncomplete, Progress, collect
from simd_client.demos.format import BadDemoFolder
from simd_client.demos.layouts import Dataset
from simd_client.demos.reader import Demos, Episode, load

__all__ = ["BadDemoFolder", "Dataset", "Demos", "DemosIncomplete", "Episode", "Progress", "collect", "load"]
