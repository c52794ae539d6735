"""Evaluates a policy on many tasks. docs/evaluate.md is the manual."""

from simd_client.evaluation.folder import BadEvaluationFolder
from simd_client.evaluation.job import evaluate
from simd_client.evaluation.report import Report, Score, Timing
from simd_client.evaluation.tasks import Episode, Task

__all__ = ["BadEvaluationFolder", "Episode", "Report", "Score", "Task", "Timing", "evaluate"]
