"""Evaluates a policy on many tasks. docs/evaluate.md is the manual."""

from simd_client.evaluation.comparison import Comparison, NotPaired, compare
from simd_client.evaluation.evaluator import Evaluator, evaluate
from simd_client.evaluation.policies import per_episode
from simd_client.evaluation.report import Report, Score, load_report
from simd_client.evaluation.results import BadEvaluationFolder, Timing
from simd_client.evaluation.rollouts import Rollout
from simd_client.evaluation.tasks import Episode, Task

__all__ = [
    "BadEvaluationFolder",
    "Comparison",
    "Episode",
    "Evaluator",
    "NotPaired",
    "Report",
    "Rollout",
    "Score",
    "Task",
    "Timing",
    "compare",
    "evaluate",
    "load_report",
    "per_episode",
]
