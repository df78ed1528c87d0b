"""transformers' `Trainer` on a mesh. Its own loop runs on every replica, and believes itself alone.

The data replicas' batches of one round are the *parts* of the batch that one process would get. Each part's loss is
weighted by its share of that batch (`parts.py`), so losses and gradients are those of the one process.
"""

from __future__ import annotations

import os
import random
from collections import deque
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from tempfile import TemporaryDirectory
from typing import Any, Iterator

import numpy
import torch
from torch import Tensor, nn

from ..checkpoint import files
from ..checkpoint.torch_file import fit_optimizer_state, read_mapped, save_dense
from ..collectives.errors import ShardValueError
from ..collectives.group import ActiveGroup
from ..collectives.membership import resolve
from ..collectives.runtime import current
from ..compat import transformers as compat
from ..compat.accelerate import plain_optimizer
from ..context.axis import Context
from ..layout.mesh import Axis, exchange_over
from ..nn.streams import private_random
from ..parameters.adapters import is_peft
from ..parameters.edits import disguised
from ..parameters.optimizers import check_optimizer
from ..parameters.record import device_of
from ..plans.splittable import forward_name
from ..plans.wrappers import core_of
from ..training.batches import Batch
from ..training.guards import Guard
from ..training.other_loops import average_copies, line_of
from .adapter_files import has_adapters
from .folder import WEIGHTS
from .loaders import Batches, without_first
from .loading import load
from .parts import TrainersAccelerator, WeighedBatch, Weighing, shares_of
from .refusals import check_arguments, mesh_to_train_on
from .saving import save_pretrained

_EARLIER_OPTIMIZER = "optimizer.safetensors"  # in the checkpoints of release 0.2.0


class Trainer(compat.base_class("transformers", "Trainer")):  # type: ignore[misc]
    """A `transformers.Trainer` for a sharded model, from which it takes its mesh and its device.

    Every replica builds one, and calls the same methods. With `n` replicas on the axis "data", it trains as plain
    `Trainer` does in one process with `n` times the `per_device_train_batch_size`. It works on a copy of `args`.

    Args:
        loss_weight: given the items of one data replica's batch, returns its weight. By default each term of its
            loss is weighted by what it is a mean over.
        context_axis: the mesh axis over which each sequence is split. By default, the one named "context", if any.
    """

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        *more: Any,
        loss_weight: Any = None,
        context_axis: Axis | None = None,
        **options: Any,
    ) -> None:
        compat.require_trainer()
        from transformers import TrainingArguments

        self._mesh, self._context_axis = mesh_to_train_on(model, context_axis)
        self._data, self._context_line = line_of(self._mesh, "data"), line_of(self._mesh, self._context_axis)
        self._context = None if self._context_line is None else Context(model, self._context_line, self._data)
        args = TrainingArguments("tmp_trainer") if args is None else args
        check_arguments(args, exchange_over(self._mesh, [args.seed, args.data_seed]))
        self._parts: deque[WeighedBatch] = deque()
        self._was_stand_in = False  # whether the last micro-batch was one
        self._loss_weight = loss_weight
        position = self._mesh.ranks.index(current().rank)
        args = compat.for_one_process(args, position, self._mesh.size(), device_of(model))
        if args.data_seed is None:  # the sampler would take the generator's seed, in which our streams keep a count
            args.data_seed = args.seed
        compat.around_skipping(without_first)
        self.__dict__["prediction_step"] = self._evaluate_part  # around a subclass's, which may skip `super()`
        super().__init__(model, args, *more, **options)
        if args.device.type == "cuda":  # without LOCAL_RANK, making TrainingArguments selects GPU 0
            torch.cuda.set_device(args.device)

    def create_accelerator_and_postprocess(self) -> None:
        """Make an accelerator that communicates over the mesh."""
        super().create_accelerator_and_postprocess()
        TrainersAccelerator.adopt(self.accelerator, self.model, self._mesh, self._context_axis, self.args.data_seed)

    # Training

    def create_optimizer(self, model: Any = None) -> Any:
        """Make the optimizer, and check that it holds the model's parameters."""
        optimizer = super().create_optimizer(model)
        check_optimizer(self.model, optimizer)
        return optimizer

    def get_total_train_batch_size(self, args: Any) -> int:
        """The samples of one optimizer step."""
        return int(args.train_batch_size * args.gradient_accumulation_steps * self.accelerator.num_processes)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> tuple[list[Any], Any]:
        """One step's micro-batches, and the count of their labels over all data replicas."""
        self.accelerator.rows = None
        fetched = [(batch, self.accelerator.rows) for batch in islice(epoch_iterator, num_batches)]
        if any(rows is None for _, rows in fetched):
            self._refuse_own_loader("get_train_dataloader")
        parts, total = self._parts_of(fetched)
        self._parts, self.accelerator.weigh = deque(parts), None
        return [batch for batch, _ in fetched], None if total is None else torch.tensor(float(total), device=device)

    def _refuse_own_loader(self, method: str) -> None:
        if self._data is not None:
            raise ShardValueError(
                f"this loader is not dealt out, so the {self._data.size()} data replicas may all get the same batches; "
                f"have {method} return self.accelerator.prepare(loader), with a loader of all the samples"
            )

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """Run one micro-batch, and return its loss over all data replicas. The last one averages the gradients."""
        part = self._parts.popleft() if self._parts else self._parts_of([(inputs, None)])[0][0]
        self._was_stand_in = part.rows == 0
        self.accelerator.rows, self.accelerator.weigh = part.rows, part.weigh
        model.train()
        # A model may divide by this count, or take its own mean. Times the share, either is this part's due.
        count = num_items_in_batch * part.share if num_items_in_batch and part.share else num_items_in_batch
        with self._running(inputs, is_training=True), self.accelerator.no_sync(self.model), part.watching:  # noqa: SIM117
            with part.noting_loss(self):
                loss = super().training_step(model, inputs, count)  # a stand-in too, since `compute_loss` may gather
        if self.accelerator.sync_gradients:
            average_copies(self.model, self._data)
            average_copies(self.model, self._context_line)
        return self._whole_loss(part, loss.float())

    @contextmanager
    def _running(self, inputs: Any, is_training: bool) -> Iterator[None]:
        """Around the model's work on one batch. First it compares the replicas' batches and weights, now and then."""
        if "_guard" not in vars(self):
            self._guard = Guard(self.model, self._data, True, self.optimizer, self._context_line)
        self._guard(batch := Batch((), dict(inputs)))
        with ExitStack() as stack:
            if self._data is not None and is_training:
                stack.enter_context(private_random(self._data.rank, self.args.device))
            if (context := self._context) is not None:
                context.prepare(batch)
                only_loss = is_training and self._has_built_in_loss() and self.label_smoother is None
                stack.enter_context(context.splitting())
                stack.enter_context(context.calling(only_loss and context.can_hide_logits()))
            yield

    def _whole_loss(self, part: WeighedBatch, loss: Tensor) -> Tensor:
        """The loss of all data replicas' batches. One that counts for nothing may be NaN."""
        due = part.weigh(loss)
        total: Tensor = self.accelerator.reduce(torch.zeros_like(loss) if due is None else due.to(loss.dtype))
        return total

    def _has_mixed_mesh_grads(self, model: nn.Module) -> bool:
        """For such gradients, Trainer would clip without the accelerator."""
        return False

    def _parts_of(self, fetched: list[tuple[Any, int | None]]) -> tuple[list[WeighedBatch], int | None]:
        """A part for each batch and its rows, and the count of all labels if the loss takes that."""
        counts = [compat.count_labels(self, batch) for batch, _ in fetched]
        own = [None if count is None else int(count) * (rows != 0) for count, (_, rows) in zip(counts, fetched)]
        shares, total = shares_of(own, self.accelerator.exchange)
        weighing = Weighing(self.accelerator.exchange, self._loss_weight, is_alone=self._data is None)
        return [WeighedBatch(batch, rows, share, weighing) for (batch, rows), share in zip(fetched, shares)], total

    def _has_built_in_loss(self) -> bool:
        is_overridden = getattr(self.compute_loss, "__func__", None) is not Trainer.compute_loss
        is_theirs = forward_name(core_of(self.model)).startswith("transformers.")
        return is_theirs and not is_overridden and self.compute_loss_func is None

    def floating_point_ops(self, inputs: Any) -> int:
        """Trainer's estimate, without a stand-in batch."""
        return 0 if self._was_stand_in else int(super().floating_point_ops(inputs))

    def store_flos(self) -> None:
        """Add up the operations of the data replicas."""
        self.current_flos: float = sum(self.accelerator.exchange(self.current_flos))
        super().store_flos()

    # Evaluation

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """Trainer's own, over a loader that is dealt out."""
        if not isinstance(dataloader, Batches):
            self._refuse_own_loader("get_eval_dataloader or get_test_dataloader")
        return super().evaluation_loop(dataloader, *args, **kwargs)

    def _evaluate_part(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Run the class's `prediction_step` on this replica's part. The loss is the whole batch's."""
        step = type(self).prediction_step
        self.accelerator.full_rows = self.args.eval_batch_size
        self.gather_function = self.accelerator.gather_for_metrics  # Seq2SeqTrainer's would miscount a short batch
        (part,), _ = self._parts_of([(inputs, self.accelerator.rows)])
        with self._running(inputs, is_training=False), part.watching:
            loss, *outputs = step(self, model, inputs, *args, **kwargs)
        return (None if loss is None else self._whole_loss(part, loss), *outputs)

    # Checkpoints

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Write the dense model or its adapters, as plain `Trainer` would. All replicas must call this."""
        from transformers.trainer import TRAINING_ARGS_NAME

        folder = self.args.output_dir if output_dir is None else output_dir
        if compat.has_own_format(self):
            self._save_own_format(folder)
        elif self._has_folder_format():
            save_pretrained(self.model, folder)
        else:
            if self.args.should_save:
                os.makedirs(folder, exist_ok=True)
            files.save(self.model, os.path.join(folder, WEIGHTS))
        if self.args.should_save:
            if (processor := self.processing_class or getattr(self.data_collator, "tokenizer", None)) is not None:
                processor.save_pretrained(folder)
            torch.save(self.args, os.path.join(folder, TRAINING_ARGS_NAME))
        self.accelerator.wait_for_everyone()
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_own_format(self, folder: str) -> None:
        """For a subclass that writes its own folder, in which each transformers model finds its dense weights to write.

        That code may run the model too, as for a model card. So all replicas run it, the others in a passing folder.
        """
        with ExitStack() as stack:
            for module in (each for each in self.model.modules() if "save_pretrained" in vars(each)):
                method = partial(type(module).save_pretrained, module)
                if compat.as_pretrained(module) is module or is_peft(module, "model"):
                    method = partial(method, state_dict=files.full_state_dict(module))
                stack.enter_context(disguised(module, type(module), {"save_pretrained": method}))
            compat.save_in_own_format(
                self, folder if self.args.should_save else stack.enter_context(TemporaryDirectory())
            )

    def _has_folder_format(self) -> bool:
        return has_adapters(self.model) or compat.as_pretrained(self.model) is not None

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        super()._save_checkpoint(*args, **kwargs)
        self.accelerator.wait_for_everyone()  # the first replica writes the last file, and deletes old checkpoints

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

        save_dense(self._mesh, self.optimizer.state_dict(), os.path.join(output_dir, OPTIMIZER_NAME))
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), os.path.join(output_dir, SCHEDULER_NAME))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: object = None) -> None:
        folder = resume_from_checkpoint
        load(self.model, folder if self._has_folder_format() else os.path.join(folder, WEIGHTS))

    def _load_best_model(self) -> None:
        self._load_from_checkpoint(self.state.best_model_checkpoint)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

        if checkpoint is None:
            return
        optimizer = plain_optimizer(self.optimizer)
        if os.path.exists(path := os.path.join(checkpoint, OPTIMIZER_NAME)):
            optimizer.load_state_dict(fit_optimizer_state(optimizer, read_mapped(path)))
        elif os.path.exists(path := os.path.join(checkpoint, _EARLIER_OPTIMIZER)):
            files.load_optimizer(self.model, path, optimizer)
        else:
            return
        self.lr_scheduler.load_state_dict(torch.load(os.path.join(checkpoint, SCHEDULER_NAME), weights_only=True))

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """On another mesh, the members of a tensor group read different files, yet must make the same batches."""
        super()._load_rng_state(checkpoint)
        for line in (self._mesh[axis] for axis in range(self._mesh.ndim)):
            if line.size() > 1 and (self._data is None or line.ranks != self._data.ranks):
                _take_first_random_state(resolve(line))


def _take_first_random_state(group: ActiveGroup) -> None:
    """Of Python, NumPy and torch on the CPU, from which a collator may draw."""
    own: Any = numpy.random.get_state()
    pythons, numpys = group.exchange([random.getstate(), [own[0], own[1].tolist(), *own[2:]]])[0]
    random.setstate((pythons[0], tuple(pythons[1]), pythons[2]))
    numpy.random.set_state(tuple(numpys))
    torch.set_rng_state(group.from_first(torch.get_rng_state()).clone())
