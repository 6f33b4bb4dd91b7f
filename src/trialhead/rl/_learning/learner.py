"""The model under training, its reference and its optimiser, on one learner of several."""

from __future__ import annotations

import contextlib
import math
import random
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trialhead.rl import _models
from trialhead.rl._learning import sharding
from trialhead.rl._learning.batches import Example, minibatches, plan_passes
from trialhead.rl._learning.optimizer import Optimizer
from trialhead.rl._learning.scoring import Scorer, Scores, Tokens
from trialhead.rl._notes import note
from trialhead.rl._ranks import Ranks
from trialhead.rl._records import Group, TokenSequence
from trialhead.rl._spec import RunSpec
from trialhead.rl.algorithms import TokenBatch

_MAX_LOG_RATIO = 20.0  # Keeps exp finite.
_MAX_KL = 10.0
_ROUNDING = {torch.float32: 2e-3, torch.bfloat16: 0.4}  # The most, as a share of the log-probs' spread.
_PASS_COST_ON_CPU = 64  # In tokens: more padding than this takes longer than another pass.

Load = Callable[[torch.dtype, torch.device], Any]


def kl_divergence(logprobs: Tensor, reference: Tensor) -> Tensor:
    """Schulman's k3 estimator, which is never negative."""
    log_ratio = (reference - logprobs).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
    return (log_ratio.expm1() - log_ratio).clamp(max=_MAX_KL)


@dataclass
class _Pass:
    """A micro-batch, and what stays the same for it throughout a step."""

    tokens: Tokens
    has_gradient: bool
    reference: Tensor | None = None
    old: Scores | None = None


class Learner:
    """Unless it is sharded, its `model` can be sampled from as it is. Every learner makes the same calls."""

    def __init__(
        self, spec: RunSpec, ranks: Ranks, load: Load | None = None, load_reference: Load | None = None
    ) -> None:
        self._spec, self._algorithm, self.ranks = spec, spec.algorithm, ranks
        self._dtype = _models.compute_dtype(spec, ranks.device)
        starting = partial(_models.load_model, spec)
        self.model, self._policy, exact = self._placed(load or starting, trains=True)
        self._weights = _models.trainable(self.model)
        self.optimizer = Optimizer(spec, ranks, self._weights, exact)
        self._reference, self._starting_adapters = self._policy, {}
        if spec.measure_kl and spec.lora:
            self._starting_adapters = {name: sharding.local(it).clone() for name, it in self._weights.items()}
        elif spec.measure_kl:
            self._reference = self._placed(load_reference or starting, trains=False)[1]

    def update(self, groups: Sequence[Group], step: int) -> dict[str, float]:
        """Takes an optimiser step for each minibatch. Every learner is given all the groups."""
        algorithm = self._algorithm
        rate = algorithm.learning_rate * min(1.0, step / max(1, algorithm.warmup_steps))
        parts = [self._passes(each) for each in minibatches(groups, algorithm, self._spec.task.max_turns)]
        if self._spec.measure_kl:
            with self._starting_weights():
                for each in (each for part in parts for each in part):
                    each.reference = self._score(self._reference, each.tokens, logprobs_only=True).logprobs
        # The first minibatch is trained on before any weight changes, so that pass gives its old log-probs.
        for each in (each for part in parts[1:] for each in part):
            each.old = self._score(self._policy, each.tokens)
        measured, norms = [], []
        for part in parts * algorithm.epochs:
            for each in part:
                with torch.set_grad_enabled(each.has_gradient):
                    measured.append(self._backward(each))
            norms.append(self.optimizer.step(rate))
            if not math.isfinite(norms[-1]):
                message = f"A gradient of step {step} was not finite, so that update was skipped."
                note("warning", "rl-update-skipped", message, step=step)
        return {**self._metrics(measured, norms), "learning_rate": rate}

    def logprobs(self, sequences: Sequence[TokenSequence]) -> list[list[float]]:
        """Of each one's trained tokens, as an exact sampler with the present weights would report them."""
        examples = [Example(each, each.logprobs) for each in sequences if each.trained]
        numbers = {id(each): number for number, each in enumerate(sequences)}
        ours = {}
        for tokens in self._share(examples):
            scores = self._score(self._policy, tokens)
            values = iter((scores.logprobs - scores.kept).tolist())
            for sequence, *_ in tokens.examples:
                ours[numbers[id(sequence)]] = [next(values) for _ in sequence.trained]
        found = {number: it for share in self.ranks.from_every_learner(ours) for number, it in share.items()}
        return [found.get(numbers[id(each)], []) for each in sequences]

    def check_scoring(self, tokenizer: Any) -> None:
        """Refuses a model for which padded rows and chunked logits don't give its own probabilities."""
        words = random.Random(0).choices(_models.ordinary_tokens(self.model, tokenizer), k=8)
        rows = [
            TokenSequence(tuple(words[:2]), words[2:6], [0, 1, 2, 3], [0.0] * 4),
            TokenSequence((words[6],), words[7:], [0], [0.0]),
        ]
        batch = {(*row.prompt, *row.tokens[:-1]): [Example(row, row.logprobs)] for row in rows}
        tokens = Tokens(batch, self.ranks.device)
        ours, plain = (self._score(self._policy, tokens, True, it).logprobs for it in (False, True))
        error, limit = float((ours - plain).abs().mean()), _ROUNDING[self._dtype] * float(plain.std())
        if error > limit + 1e-5:
            raise ValueError(
                f"A model of type {self.model.config.model_type!r} can't be trained here: one pass over a "
                f"sequence and a pass for each of its tokens differ by {error:.2g} nats a token. Use a "
                "causal language model."
            )

    def whole_weights(self) -> Iterator[tuple[str, Tensor]]:
        """The trained weights as a sampler has them, one at a time. Under FSDP each is a collective."""
        return ((name, sharding.whole(it.detach().to(self._dtype))) for name, it in self._weights.items())

    def _placed(self, load: Load, trains: bool) -> tuple[Any, Scorer, dict[str, Tensor]]:
        """The model, its scorer, and float32 copies of the trained weights that it has rounded."""
        spec, ranks, dtype = self._spec, self.ranks, self._dtype
        stored = torch.float32 if trains and not spec.lora else dtype
        scored = partial(Scorer, algorithm=spec.algorithm, recompute=bool(spec.gradient_checkpointing))
        if spec.sharded:
            whole = load(stored, torch.device("cpu")) if ranks.rank == 0 else None
            configs = ranks.from_first_learner(None if whole is None else _models.configs_of(whole))
            model = _models.empty_model(spec, dtype, *configs or ())
            scorer = scored(model if trains else model.requires_grad_(False))
            sharding.shard(scorer, {} if whole is None else _models.tensors_of(whole), ranks, dtype)
            return model, scorer, {}
        model = load(dtype, ranks.device)
        if not trains:
            return model, scored(model.requires_grad_(False)), {}
        exact = _models.trainable(model if stored == dtype else load(stored, ranks.device))
        exact = {name: weight.detach() for name, weight in exact.items()}
        if spec.lora:
            _models.cast_adapters(model, dtype)
        rounded = [name for name, it in _models.trainable(model).items() if it.dtype != torch.float32]
        return model, scored(model), {name: exact[name] for name in rounded}

    def _passes(self, examples: Sequence[Example]) -> list[_Pass]:
        """Examples that can have no gradient are only measured. AdamW moves on even if all are such."""
        kinds: dict[bool, list[Example]] = {False: [], True: []}
        may_skip = self._algorithm._has_built_in_loss() and not self._algorithm.kl_coef
        for example in examples:
            kinds[not may_skip or any(example.advantages)].append(example)
        kinds[True] = kinds[True] or [kinds[False].pop()]
        return [_Pass(tokens, kind) for kind, some in kinds.items() for tokens in self._share(some)]

    def _share(self, examples: Sequence[Example]) -> list[Tokens]:
        padding = _PASS_COST_ON_CPU if self.ranks.device.type == "cpu" else math.inf
        plans = plan_passes(examples, self._spec.learners, self._spec.micro_batch_tokens, padding)
        return [Tokens(batch, self.ranks.device) for batch in plans[self.ranks.rank]]

    @torch.no_grad()
    def _score(
        self, scorer: Any, tokens: Tokens, logprobs_only: bool = False, plainly: bool = False
    ) -> Scores:
        scores: Scores = scorer(tokens, logprobs_only, plainly)
        if self._spec.sharded:
            scorer.reshard()  # Older versions of torch keep the root whole, where it would go stale.
        return scores

    @contextlib.contextmanager
    def _starting_weights(self) -> Iterator[None]:
        """With LoRA, the reference is the same model with the adapters that the run began with."""
        trained = {name: sharding.local(self._weights[name]).clone() for name in self._starting_adapters}
        for name, value in self._starting_adapters.items():
            sharding.local(self._weights[name]).copy_(value)
        yield
        for name, value in trained.items():
            sharding.local(self._weights[name]).copy_(value)

    def _backward(self, each: _Pass) -> dict[str, Tensor]:
        """Returns sums over the tokens, and the largest gap."""
        algorithm, tokens = self._algorithm, each.tokens
        scores: Scores = self._policy(tokens)
        if not tokens.targets:
            if each.has_gradient:  # The other learners wait for its collectives.
                torch.autograd.backward(scores.logprobs.sum())
            return {}
        old = each.old = each.old or Scores(*(values.detach() for values in scores))
        batch = TokenBatch(
            logprobs=scores.logprobs,
            old_logprobs=old.logprobs,
            sampled_logprobs=tokens.sampled,
            reference_logprobs=each.reference,
            entropies=scores.entropies,
            advantages=tokens.advantages,
            sequences=tokens.sequences,
        )
        losses, theirs = _checked(algorithm.loss(batch), len(tokens.targets))
        gaps = (old.logprobs - old.kept - tokens.sampled).abs()
        measured = {"entropy": scores.entropies, "logprob_gap": gaps, "tokens": torch.ones_like(gaps)}
        measured |= {name if name == "clipped" else f"loss_{name}": it for name, it in theirs.items()}
        if (cap := algorithm.max_importance_weight) is not None:
            importance = (old.logprobs - tokens.sampled).exp()
            losses, measured["importance_truncated"] = losses * importance.clamp(max=cap), importance > cap
        loss = (losses * tokens.weights).sum()
        if each.reference is not None:
            measured["kl"] = kl_divergence(scores.logprobs, each.reference)
            loss = loss + algorithm.kl_coef * (measured["kl"] * tokens.kl_weights).sum()
        # What a chunk computes again is freed only by a backward pass through all of it, used or not.
        loss = loss + 0 * scores.entropies.sum()
        if each.has_gradient:  # The learners' gradients are averaged, and we want their sum.
            torch.autograd.backward(loss * self._spec.learners)
        sums = {name: values.detach().float().sum() for name, values in measured.items()}
        return {**sums, "loss": loss.detach(), "logprob_gap_max": gaps.max()}

    def _metrics(self, measured: Sequence[Mapping[str, Tensor]], norms: Sequence[float]) -> dict[str, float]:
        ours = [{name: float(value) for name, value in each.items()} for each in measured if each]
        sums: Any = Counter()
        largest = []
        for each in (each for share in self.ranks.from_every_learner(ours) for each in share):
            largest.append(each["logprob_gap_max"])
            sums.update({name: value for name, value in each.items() if name != "logprob_gap_max"})
        tokens, loss = sums.pop("tokens", 0), sums.pop("loss", 0)
        per_token, per_update = (1 / count if count else math.nan for count in (tokens, len(norms)))
        always = (*(["kl"] if self._spec.measure_kl else []), "entropy", "clipped", "logprob_gap")
        return {
            **{name: sums[name] * per_token for name in (*always, *sums)},
            "logprob_gap_max": max(largest, default=math.nan),
            "loss": loss * per_update,
            "grad_norm": sum(norms) * per_update,
            "trained_tokens": round(tokens / self._algorithm.epochs),
        }


def _checked(answer: Any, count: int) -> tuple[Tensor, Mapping[str, Tensor]]:
    if not isinstance(answer, tuple) or len(answer) != 2 or not isinstance(answer[1], Mapping):
        raise TypeError(
            f"The algorithm's loss returned a {type(answer).__name__}. Return (losses, metrics), where "
            "metrics is a dict, which may be empty."
        )
    for name, values in (("losses", answer[0]), *answer[1].items()):
        if not isinstance(values, Tensor) or values.shape != (count,):
            given = f"shape {tuple(values.shape)}" if isinstance(values, Tensor) else repr(values)
            raise ValueError(
                f"The algorithm's loss gave {given} for {name}. Give a tensor with a value for each token, "
                f"of shape ({count},): the learner reduces them."
            )
    return answer[0], answer[1]
