"""The log-probabilities of sampled tokens, without ever holding the logits of a whole batch."""

from __future__ import annotations

import bisect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from trialhead.rl import _models
from trialhead.rl._learning.batches import MicroBatch
from trialhead.rl.algorithms import Algorithm

CHUNK_LOGITS = 1 << 26
_IMPOSSIBLE = -1e4  # A banned token's -inf would make its share of the entropy NaN.


class Tokens:
    """A micro-batch's inputs, and flat values with an entry for each trained token, in order of example."""

    def __init__(self, batch: MicroBatch, device: torch.device) -> None:
        rows = list(batch) or [(0,)]
        width = max(map(len, rows))
        # No token sees padding on its right, so there is no mask, which some models would ignore.
        self.input_ids = torch.tensor([row + row[-1:] * (width - len(row)) for row in rows], device=device)
        self.examples = [example for examples in batch.values() for example in examples]
        self.targets: list[tuple[int, int]] = []  # The flat position that predicts each, and its id.
        for row, examples in enumerate(batch.values()):
            for sequence, *_ in examples:
                start = row * width + len(sequence.prompt) - 1
                self.targets += [(start + place, sequence.tokens[place]) for place in sequence.trained]
        values = [
            (logprob, advantage, weight, kl_weight, number)
            for number, (sequence, advantages, weight, kl_weight) in enumerate(self.examples)
            for logprob, advantage in zip(sequence.logprobs, advantages, strict=True)
        ]
        columns = torch.tensor(values, dtype=torch.float32, device=device).view(-1, 5).T
        self.sampled, self.advantages, self.weights, self.kl_weights, numbers = columns
        self.sequences = numbers.long()


class Scores(NamedTuple):
    logprobs: Tensor
    entropies: Tensor
    kept: Tensor  # The log of the probability that top-p keeps, by which a sampler's log-probs are higher.


class _BodyDone(Exception):
    pass


class Scorer(nn.Module):
    """Runs a model's body once, and the rest of its forward pass on one chunk of positions at a time.

    The model's own code makes the logits, since many models scale, cap or mask them after the head.
    """

    def __init__(self, model: Any, algorithm: Algorithm, recompute: bool = False) -> None:
        super().__init__()
        self.model = _models.without_wrapper(model)
        self._temperature, self._top_p = algorithm.temperature, algorithm.top_p
        self._trains_entropy = not algorithm._has_built_in_loss()
        self._chunk = max(1, CHUNK_LOGITS // self.model.config.get_text_config().vocab_size)
        head = self.model.get_output_embeddings()
        self._bodies = [
            module
            for module in self.model.modules()
            if isinstance(module, PreTrainedModel)
            and module is not self.model
            and head not in module.modules()
        ]
        for block in blocks_of(self.model) if recompute else ():
            # Transformers' own switch acts only in training mode, which also turns dropout on.
            block.forward = partial(_recomputed, block.forward)

    def forward(self, tokens: Tokens, logprobs_only: bool = False, plainly: bool = False) -> Scores:
        """`plainly` is for checks: the whole model runs for each token, and sees only those before it."""
        if plainly:
            return self._score_plainly(tokens)
        body, output = self._run_body(tokens.input_ids)
        index = partial(torch.tensor, dtype=torch.long, device=tokens.input_ids.device)
        order = sorted(range(len(tokens.targets)), key=tokens.targets.__getitem__)
        positions = sorted({position for position, _ in tokens.targets}) or [0]
        slot_of = {position: slot for slot, position in enumerate(positions)}
        slots, ids = [slot_of[tokens.targets[at][0]] for at in order], [tokens.targets[at][1] for at in order]
        chunks = output.last_hidden_state.flatten(0, 1)[index(positions)].split(self._chunk)
        score = partial(self._score, body, type(output), logprobs_only)
        parts = []
        for number, hidden in enumerate(chunks):
            first = number * self._chunk
            ours = slice(bisect.bisect_left(slots, first), bisect.bisect_left(slots, first + self._chunk))
            arguments = (hidden, index(slots[ours]) - first, index(ids[ours]))
            parts.append(score(*arguments) if len(chunks) == 1 else _recomputed(score, *arguments))
        back = index(order).argsort()
        return Scores(*(torch.cat(values)[back] for values in zip(*parts, strict=True)))

    def _score_plainly(self, tokens: Tokens) -> Scores:
        found = []
        for position, token in tokens.targets:
            row, last = divmod(position, tokens.input_ids.shape[1])
            logits = self.model(input_ids=tokens.input_ids[None, row, : last + 1], use_cache=False).logits
            found.append((logits[0, -1].float() / self._temperature).log_softmax(-1)[token])
        logprobs = torch.stack(found)
        return Scores(logprobs, torch.zeros_like(logprobs), torch.zeros_like(logprobs))

    def _run_body(self, input_ids: Tensor) -> tuple[nn.Module, Any]:
        """The body is the outermost model without the head that the forward pass calls."""
        entered: list[nn.Module] = []

        def leave(module: nn.Module, _: Any, output: Any) -> None:
            if module is entered[0] and hasattr(output, "last_hidden_state"):
                raise _BodyDone(module, output)

        hooks = [it.register_forward_pre_hook(lambda it, _: entered.append(it)) for it in self._bodies]
        hooks += [it.register_forward_hook(leave) for it in self._bodies]
        try:
            self.model(input_ids=input_ids, use_cache=False)
        except _BodyDone as done:
            return done.args[0], done.args[1]
        finally:
            for hook in hooks:
                hook.remove()
        raise self._refusal()

    def _refusal(self) -> ValueError:
        return ValueError(
            f"{type(self.model).__name__} can't be trained: its logits don't follow from its last hidden "
            "states alone. Use a model of another architecture."
        )

    def _score(
        self, body: Any, output: type, logprobs_only: bool, hidden: Tensor, slots: Tensor, ids: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        body.forward = lambda *_, **__: output(last_hidden_state=hidden[None])
        try:
            logits = self.model(input_ids=ids.new_zeros(1, len(hidden)), use_cache=False).logits[0].float()
        except (AttributeError, IndexError) as error:
            raise self._refusal() from error
        finally:
            del body.forward
        if self._temperature != 1:
            logits = logits / self._temperature
        logprobs = logits.log_softmax(-1)
        del logits
        chosen = logprobs[slots, ids]
        entropies = kept = torch.zeros_like(chosen)
        if not logprobs_only:
            logprobs = logprobs if self._trains_entropy else logprobs.detach()
            probabilities = logprobs.exp()
            if self._top_p < 1:
                kept = _nucleus_mass(probabilities.detach(), self._top_p).log()[slots]
            entropies = -torch.einsum("tv,tv->t", probabilities, logprobs.clamp(min=_IMPOSSIBLE))[slots]
        return chosen, entropies, kept


def blocks_of(model: Any) -> list[nn.Module]:
    """The repeated layers, which are what is recomputed and sharded as one."""
    names = set(model._no_split_modules or ())

    def inside(parent: nn.Module) -> list[nn.Module]:
        found = []
        for child in parent.children():
            is_layer = isinstance(child, GradientCheckpointingLayer) or type(child).__name__ in names
            found += [child] if is_layer and isinstance(parent, nn.ModuleList) else inside(child)
        return found

    return inside(model)


def _recomputed(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    return checkpoint(partial(function, **kwargs), *args, use_reentrant=False, preserve_rng_state=False)


def _nucleus_mass(probabilities: Tensor, top_p: float) -> Tensor:
    """Of the fewest likeliest tokens that have at least `top_p`."""
    sums = probabilities.sort(-1, descending=True).values.cumsum_(-1)
    last = torch.searchsorted(sums, sums.new_full((len(sums), 1), top_p))
    return sums.gather(-1, last.clamp(max=sums.shape[-1] - 1))[:, 0]
