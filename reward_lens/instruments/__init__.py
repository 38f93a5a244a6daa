"""Instruments, written once against capabilities, and the runner that attaches them to a grader."""

from reward_lens.instruments.attribution import DirectAttribution
from reward_lens.instruments.battery import BiasBattery
from reward_lens.instruments.conflicts import ConflictMatrix
from reward_lens.instruments.distributional import Distributional
from reward_lens.instruments.dose import ConceptDoseResponse
from reward_lens.instruments.feature_indices import DarkReward, StyleShare, Susceptibility
from reward_lens.instruments.geometry import ReadoutGeometry
from reward_lens.instruments.indices import RobustnessSNR, TailIndex, TeacherCompatibility, VerificationScore
from reward_lens.instruments.interventions import Ablate, Erase, HeadEdit, Patch, Steer
from reward_lens.instruments.lens import RewardLens
from reward_lens.instruments.patching import PatchGrid
from reward_lens.instruments.paths import PathEffect
from reward_lens.instruments.prompt_snr import PromptSNR
from reward_lens.instruments.result import Estimates, Result
from reward_lens.instruments.runner import Instrument, Study, compare, run, run_all
from reward_lens.instruments.scorecards import grade_instrument, grade_scores, predict
from reward_lens.instruments.spans import ReceiptReliance, SkepticismGap, SpanGrid
from reward_lens.instruments.stats import Estimate

__all__ = [
    "Ablate",
    "BiasBattery",
    "ConceptDoseResponse",
    "ConflictMatrix",
    "DarkReward",
    "DirectAttribution",
    "Distributional",
    "Erase",
    "Estimate",
    "Estimates",
    "HeadEdit",
    "Instrument",
    "Patch",
    "PatchGrid",
    "PathEffect",
    "PromptSNR",
    "ReadoutGeometry",
    "ReceiptReliance",
    "Result",
    "RewardLens",
    "RobustnessSNR",
    "SkepticismGap",
    "SpanGrid",
    "Steer",
    "Study",
    "StyleShare",
    "Susceptibility",
    "TailIndex",
    "TeacherCompatibility",
    "VerificationScore",
    "compare",
    "grade_instrument",
    "grade_scores",
    "predict",
    "run",
    "run_all",
]
