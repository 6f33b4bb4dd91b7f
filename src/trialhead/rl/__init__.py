"""Trains a language model on rewards, on a laptop or a cluster. Only the workers import torch."""

from trialhead.rl.algorithms import CISPO, DAPO, GRPO, GSPO, RLOO, Algorithm, DrGRPO, TokenBatch
from trialhead.rl.config import Evaluation, LoRA, Sandbox
from trialhead.rl.errors import EpisodeError, RowError
from trialhead.rl.generation import VLLM, Completion, GenerationRequest, Generator
from trialhead.rl.plan import NotEnoughMemoryError, Plan
from trialhead.rl.reward import Reward
from trialhead.rl.trainer import RLTrainer, load_model

__all__ = [
    "CISPO", "DAPO", "GRPO", "GSPO", "RLOO", "VLLM", "Algorithm", "Completion", "DrGRPO", "EpisodeError",
    "Evaluation", "GenerationRequest", "Generator", "LoRA", "NotEnoughMemoryError", "Plan", "RLTrainer",
    "Reward", "RowError", "Sandbox", "TokenBatch", "load_model",
]  # fmt: skip
