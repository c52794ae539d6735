"""RLBench's demonstrations: `collect` records them in parallel into a folder, and `load` reads it."""

from simd_client.demos.collector import DemosIncomplete, Progress, collect
from simd_client.demos.reader import BadDemoFolder, Demo, Demos, load
from simd_client.demos.writer import Dataset

__all__ = ["BadDemoFolder", "Dataset", "Demo", "Demos", "DemosIncomplete", "Progress", "collect", "load"]
