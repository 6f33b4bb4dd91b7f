"""Trains a language model on rewards, on a laptop or a cluster. Only the workers import torch."""

from trialhead.rl.algorithms import DAPO, GRPO, RLOO, DrGRPO
from trialhead.rl.config import Evaluation, LoRA, Sandbox
from trialhead.rl.errors import EpisodeError, RowError
from trialhead.rl.generation import Completion, GenerationRequest, Generator
from trialhead.rl.reward import Reward
from trialhead.rl.trainer import RLTrainer

__all__ = [
    "DAPO", "GRPO", "RLOO", "Completion", "DrGRPO", "EpisodeError", "Evaluation", "GenerationRequest",
    "Generator", "LoRA", "RLTrainer", "Reward", "RowError", "Sandbox",
]  # fmt: skip
