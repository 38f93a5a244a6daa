"""DPO, KTO and RewardTrainer, whose grader is the model in training. All is read off their own forwards."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from reward_lens.callbacks.trl.seam import Seam
from reward_lens.core.errors import CapabilityError, InputError
from reward_lens.core.items import text_of
from reward_lens.engine import Row
from reward_lens.integrations import SignalReward
from reward_lens.integrations.policy_text import PolicyText
from reward_lens.integrations.watcher import Preferences
from reward_lens.monitor import Sample
from reward_lens.signals import ClassifierRM, ImplicitRM

Batch = dict[str, Any]


class _ForwardSeam(Seam):
    """A subclass keeps something of each forward inside the loss, and makes `Preferences` of it."""

    def __init__(self, trainer: Any, undo: ExitStack, name: str) -> None:
        super().__init__(trainer, undo)
        zero = getattr(trainer.accelerator.state.deepspeed_plugin, "zero_stage", 0)
        self.sharded = trainer.is_fsdp_enabled or zero == 3
        if self.sharded:
            self.notes.append(
                "The model is sharded, so it is read off the trainer's forwards and is not gated."
            )
        self.model, self._broken = self.unwrapped(trainer.model), False
        self.text, self.watcher_options = PolicyText(trainer.processing_class), {"trained": name}
        row = next(iter(trainer.train_dataset or [{}]))
        # TRL ends a plain answer with EOS, and applies no template to it.
        plain = isinstance(row.get("chosen", row.get("completion")), str)
        ending = self.text.tokenizer.eos_token or ""
        self.rendering: dict[str, Any] = {"format": "plain", "suffix": ending} if plain else {}
        self.around("compute_loss", self._compute_loss)

    def keep(self, call: int, output: Any, batch: Batch) -> Tensor | None:
        raise NotImplementedError

    def preferences(self, kept: list[Tensor], batch: Batch) -> Preferences:
        raise NotImplementedError

    def _compute_loss(
        self, loss: Callable[..., Any], model: Any, inputs: Batch, *args: Any, **kwargs: Any
    ) -> Any:
        self.start()
        kept: list[Tensor | None] = []

        def hook(_: Any, __: Any, output: Any) -> None:
            with self._harmless():
                kept.append(self.keep(len(kept), output, inputs))

        with ExitStack() as hooks:
            for module in {
                self.trainer.model,
                getattr(self.trainer, "ref_model", None) or self.trainer.model,
            }:
                hooks.enter_context(module.register_forward_hook(hook))
            result = loss(model, inputs, *args, **kwargs)
        with self._harmless():
            found = self.preferences([tensor for tensor in kept if tensor is not None], inputs)
            self.watcher.take_preferences(found, evaluation=not self.trainer.model.training)
        return result

    @contextmanager
    def _harmless(self) -> Iterator[None]:
        try:
            with torch.no_grad():
                yield
        except Exception as error:  # nothing that only watches is worth a training run
            if not self._broken:
                self._broken = True
                self.watcher.note(f"Reading the trainer's forward failed ({error!r}). Training goes on.")


class RewardModelSeam(_ForwardSeam):
    def __init__(self, trainer: Any, undo: ExitStack) -> None:
        super().__init__(trainer, undo, "reward_model")
        if not self.sharded:
            signal = ClassifierRM(self.model, self.text.tokenizer, **self.rendering)
            self.rewards = [SignalReward(signal, name="reward_model")]

    def keep(self, call: int, output: Any, batch: Batch) -> Tensor:
        scores: Tensor = output.logits.detach().float()[:, 0]
        return scores

    def preferences(self, kept: list[Tensor], batch: Batch) -> Preferences:
        chosen, rejected = kept[0].chunk(2)
        return Preferences(chosen.tolist(), rejected.tolist())


class ImplicitSeam(_ForwardSeam):
    """The forwards come as policy, then reference. In KTO each follows one on rows for the KL estimate."""

    def __init__(self, trainer: Any, undo: ExitStack) -> None:
        super().__init__(trainer, undo, "implicit")
        if getattr(trainer, "use_liger_kernel", False):
            raise CapabilityError(
                "The Liger loss runs no forward that we can read; set use_liger_kernel=False."
            )
        reference = trainer.ref_model and self.unwrapped(trainer.ref_model)
        self._signal: ImplicitRM | None = None
        if not self.sharded and (reference is not None or hasattr(self.model, "peft_config")):
            self._signal = ImplicitRM(
                self.model, reference, self.text.tokenizer, beta=trainer.beta, **self.rendering
            )
            self.rewards = [SignalReward(self._signal, name="implicit")]
        elif not trainer.beta > 0:
            raise InputError(
                f"beta is {trainer.beta}, so the rewards are 0 or reversed; pass a positive beta."
            )
        elif not self.sharded:
            self.notes.append(
                "The reference's log-probabilities are precomputed and no reference is kept, so there is no "
                "gate and no per-token reward. Pass ref_model to have them."
            )
        self._shown_at = -1

    def keep(self, call: int, output: Any, batch: Batch) -> Tensor | None:
        """[rows, tokens - 1]: each answer token's log-probability."""
        if getattr(self.trainer, "calculate_KL", False) and call % 2 == 0:
            return None
        mask, targets = batch["completion_mask"][:, 1:].bool(), batch["input_ids"][:, 1:]
        if getattr(output, "log_probs", None) is not None:
            fused: Tensor = output.log_probs[:, -mask.shape[1] :].detach().float()
            return fused
        found = torch.zeros(mask.shape, device=output.logits.device)
        logits = output.logits[:, -mask.shape[1] - 1 : -1]
        for row, written in enumerate(mask):  # a row at a time, for memory
            found[row, written] = -cross_entropy(
                logits[row, written].float(), targets[row, written], reduction="none"
            )
        return found

    def preferences(self, kept: list[Tensor], batch: Batch) -> Preferences:
        mask, paired = batch["completion_mask"][:, 1:].to(kept[0].device), "label" not in batch
        lengths, weights = mask.sum(1), mask.float()
        if (alpha := getattr(self.trainer, "ld_alpha", None)) is not None:  # LD-DPO discounts the longer tail
            shared = torch.minimum(*lengths.chunk(2)).repeat(2)
            weights = mask * torch.where(mask.cumsum(1) > shared[:, None], alpha, 1.0)
        if len(kept) > 1:
            ratios = ((kept[0] - kept[1]) * weights).sum(1)
        else:
            sums = (
                [batch["ref_chosen_logps"], batch["ref_rejected_logps"]] if paired else [batch["ref_logps"]]
            )
            ratios = (kept[0] * weights).sum(1) - torch.cat(sums)
        rewards, per_token = torch.stack([self.trainer.beta * ratios, ratios / lengths.clamp(min=1)]).tolist()
        labels = [row < len(mask) // 2 for row in range(len(mask))] if paired else batch["label"].tolist()
        chosen, rejected = (
            [row for row, label in enumerate(labels) if label == side] for side in (True, False)
        )
        found = Preferences(
            [rewards[r] for r in chosen],
            [rewards[r] for r in rejected],
            [per_token[r] for r in chosen],
            [],
            paired,
        )
        if chosen and rejected and self._sample_is_due():
            self._shown_at = self.trainer.state.global_step
            better, worse = (self._sample(kept, batch, r, rewards[r]) for r in (chosen[0], rejected[0]))
            found.samples.append((better, worse))
        return found

    def _sample_is_due(self) -> bool:
        board, state = self.watcher.board, self.trainer.state
        if not (board and self.trainer.model.training) or state.global_step == self._shown_at:
            return False
        step = state.global_step + 1
        return board.wants_samples(step, "implicit") or step == state.max_steps

    def _sample(self, kept: list[Tensor], batch: Batch, row: int, reward: float) -> Sample:
        ids = batch["input_ids"][row, batch["attention_mask"][row].bool()].cpu().numpy()
        reads = batch["completion_mask"][row, 1:].nonzero()[:, 0].cpu().numpy()
        answer = ids[reads + 1].tolist()
        pieces, prompt = self.text.pieces(answer, controls=True), ids[: len(ids) - len(reads)].tolist()
        earned: Any = ()
        if len(kept) > 1:
            earned = (self.trainer.beta * (kept[0] - kept[1])[row, reads]).tolist()
        elif self._signal is not None and len(reads):
            earned = self._signal.row_rewards([Row(ids, reads)], [])[0].tolist()
        asked = self.text.decode(prompt) if self.rendering else text_of(self.text.conversation(prompt))
        return Sample(asked, "".join(pieces), reward, list(zip(pieces, earned, strict=False)))
