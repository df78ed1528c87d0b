"""torch.distributed's process group over shared memory.

Each collective runs at once, as a transfer of flat tensors on a `ShmChannel`, and returns a `Work` that is complete.
Members compare their calls, and notice lost peers, as in our own groups. `send` and `recv` go by `mailboxes.py`.
"""

from __future__ import annotations

import functools
import warnings
from datetime import timedelta
from typing import Any, Callable, Sequence, cast

import torch
from torch import Tensor

from ...compat import F, eager, has_memory, lacks_values, tracer_of
from ...compat_distributed import (
    PythonProcessGroup,
    PythonWork,
    finished_work,
    reduction_of,
    show_to_dispatch_modes,
)
from ...cuts import Cut, dtype_name
from ...errors import ShardError, ShardTypeError, ShardValueError, mismatch
from ...pairs import Collective
from ..channel import STACK
from ..cores import can_spin, usable_cores
from ..departures import Departures
from ..meeting import Meeting
from ..transfer import Transfer, UnevenTransfer, check_reducible
from .arena import attach
from .barrier import BarrierOfThisCpu
from .channel import ShmChannel
from .copies import is_bytes
from .mailboxes import Mailboxes, Receive

Tensors = Sequence[Tensor]

# By the name of torch's ReduceOp, how a transfer reduces.
_REDUCTIONS = {
    **dict.fromkeys(["SUM", "AVG", "PREMUL_SUM"], "sum"),
    **{"PRODUCT": "product", "MIN": "min", "MAX": "max", "BAND": "and", "BOR": "or", "BXOR": "xor"},
}


def _collective(method: F) -> F:
    """Has a method that returns its outputs return torch's `Work`."""

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        show_to_dispatch_modes()
        with torch.no_grad():
            return finished_work(method(*args, **kwargs))

    return cast(F, eager(call))


class ShmProcessGroup(PythonProcessGroup):
    """Member `rank` of `ranks`, which meet through `store`. torch calls the methods, and says what each must do."""

    def __init__(
        self, store: Any, ranks: tuple[int, ...], rank: int, name: str, timeout: float, departures: Departures | None
    ) -> None:
        super().__init__(rank, len(ranks), name, timeout)
        meeting = Meeting(store, rank, len(ranks), timeout)
        spin = can_spin(meeting.gather(usable_cores()))
        arena = attach(len(ranks), rank, meeting.gather)
        if isinstance(arena, tuple):
            raise ShardError(
                f"replica {ranks[arena[0]]} cannot share memory with the other members of its process group "
                f'({arena[1]}). The back end "shm" is for the processes of one user on one host; use "gloo"'
            )
        self._channel = ShmChannel(BarrierOfThisCpu(arena, ranks, rank, timeout, spin), departures)
        self._channel.key = f"torch's process group {name} of {ranks}"
        self._mailboxes, self._seconds = Mailboxes(arena, self._channel, departures), timeout

    def getBackendName(self) -> str:
        return "shm"

    def calls(self) -> dict[str, int]:
        """As `Runtime.calls`."""
        counts = {self._channel.key: self._channel.calls, **self._mailboxes.counts()}
        return dict.fromkeys(counts, -1) if self._channel.broken else counts

    # Reductions

    @_collective
    def allreduce(self, tensors: Tensors | Tensor, opts: Any = None) -> Any:
        for x in _listed(tensors):
            self._reduce("all_reduce", Collective("all_reduce"), x, x, opts)
        return _listed(tensors)

    allreduce_coalesced = allreduce

    @_collective
    def reduce(self, tensors: Tensors | Tensor, opts: Any) -> Any:
        root = self._root("reduce", opts)
        for x in _listed(tensors):
            out = x if root == self.rank() else torch.empty(x.shape, dtype=x.dtype, device="cpu")
            self._reduce(f"reduce to position {root}", Collective("all_reduce"), x, out, opts)
        return _listed(tensors)

    @_collective
    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Any:
        for out, parts in zip(outputs, inputs):
            self._check_parts("reduce_scatter", parts, out.dtype)
            cut = Cut(0, tuple(part.numel() for part in parts))
            self._reduce("reduce_scatter", Collective("reduce_scatter", cut), _joined(parts), out, opts)
        return outputs

    def reduce_scatter_single(self, out: Tensor, x: Tensor, opts: Any = None) -> Any:
        return self.reduce_scatter_single_coalesced([out], [x], opts)

    @_collective
    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Any:
        for out, x in zip(outputs, inputs):
            self._reduce("reduce_scatter", Collective("reduce_scatter", Cut(0)), x, out, opts)
        return outputs

    # Collectives that only move data

    @_collective
    def broadcast(self, tensors: Tensors | Tensor, opts: Any) -> Any:
        src = self._root("broadcast", opts)
        for x in _listed(tensors):
            self._run("broadcast", Collective("broadcast", src=src), x, x)
        return _listed(tensors)

    @_collective
    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Any:
        for parts, x in zip(outputs, inputs):
            self._check_parts("all_gather", parts, x.dtype)
            sizes = tuple(part.numel() for part in parts)
            whole = torch.empty(sum(sizes), dtype=x.dtype, device="cpu")
            self._run("all_gather", Collective("all_gather", join=Cut(0, sizes)), x, whole)
            _spread(whole, parts)
        return [part for parts in outputs for part in parts]

    def allgather_coalesced(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Any:
        return self.allgather(list(zip(*outputs)), inputs)

    def all_gather_single(self, out: Tensor, x: Tensor, opts: Any = None) -> Any:
        return self.all_gather_single_coalesced([out], [x])

    @_collective
    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Any:
        for out, x in zip(outputs, inputs):
            self._run("all_gather", Collective("all_gather", join=Cut(0)), x, out)
        return outputs

    @_collective
    def all_to_all_single(
        self, out: Tensor, x: Tensor, out_rows: Sequence[int], x_rows: Sequence[int], opts: Any = None
    ) -> Any:
        self._all_to_all("all_to_all", x, self._sizes(x, x_rows), out, self._sizes(out, out_rows))
        return [out]

    @_collective
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Any:
        self._trade("all_to_all", inputs, outputs)
        return outputs

    @_collective
    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Any:
        root = self._root("gather", opts)
        received = outputs[0] if root == self.rank() else self._only_at(None, inputs[0])
        self._trade(f"gather to position {root}", self._only_at(root, inputs[0]), received)
        return received if root == self.rank() else []

    @_collective
    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Any:
        root = self._root("scatter", opts)
        sent = inputs[0] if root == self.rank() else self._only_at(None, outputs[0])
        self._trade(f"scatter from position {root}", sent, self._only_at(root, outputs[0]))
        return outputs

    @_collective
    def barrier(self, opts: Any = None) -> Any:
        self._channel.meet("barrier")
        return []

    # From one member to another

    @eager
    def send(self, tensors: Tensors, receiver: int, tag: int) -> Any:
        self._check_peer(receiver)
        show_to_dispatch_modes()
        with torch.no_grad():
            number = self._mailboxes.send(_flat(tensors[0]), receiver, tag, self._seconds)
        is_sent = functools.partial(self._mailboxes.is_sent, receiver, number)
        return _Message(self._mailboxes, is_sent, [receiver], f"send of {_text(tensors[0])}", self._seconds, tensors)

    @eager
    def recv(self, tensors: Tensors, sender: int | None, tag: int) -> Any:
        if sender is not None:
            self._check_peer(sender)
        show_to_dispatch_modes()
        out = tensors[0]
        target = _flat(out) if _is_plain(out) else torch.empty(out.numel(), dtype=out.dtype, device="cpu")
        self._mailboxes.post(receive := Receive(target, sender, tag))
        peers = [peer for peer in range(self.size()) if peer != self.rank() and sender in (peer, None)]
        header = f"recv of {_text(out)}"
        return _Message(self._mailboxes, lambda: receive.is_done, peers, header, self._seconds, tensors, receive)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Any:
        return self.recv(tensors, None, tag)

    # What they share

    def _reduce(self, what: str, collective: Collective, x: Tensor, out: Tensor, opts: Any) -> None:
        name, factor = ("SUM", None) if opts is None else reduction_of(getattr(opts, "reduceOp", opts))
        scaled = x if factor is None else (x * factor).to(x.dtype)
        finish = functools.partial(_divide, by=self.size()) if name == "AVG" else None
        self._run(f"{what} ({name})", collective, scaled, out, _REDUCTIONS[name], finish)

    def _run(
        self,
        what: str,
        collective: Collective,
        x: Tensor,
        out: Tensor,
        how: str | None = None,
        finish: Callable[[Tensor], None] | None = None,
    ) -> None:
        try:
            transfer = _plan(what, collective, how, x.numel(), x.dtype, self.size(), self.rank())
        except ShardError as error:
            self._channel.refuse(f"{what} of {_text(x)}", error)
        self._move(what, transfer, x, out, finish)

    def _move(
        self, what: str, transfer: Transfer, x: Tensor, out: Tensor, finish: Callable[[Tensor], None] | None = None
    ) -> None:
        """Fill `out` with the transfer's result: directly, if its memory allows that."""
        if (out.numel(),) != transfer.shape or out.dtype != x.dtype:
            result = f"{dtype_name(x.dtype)} {transfer.shape}"
            self._channel.refuse(what, ShardValueError(f"the output is {_text(out)}, and must be {result}"))
        if lacks_values(x):
            self._channel.meet(f"{transfer.header}, without values")
            return
        try:
            source = _flat(x)
        except ShardError as error:
            self._channel.refuse(what, error)
        is_direct = _is_plain(out) and _can_fill(transfer, source, out)
        result = self._channel.run(transfer, source, _flat(out) if is_direct else None)
        if finish is not None:
            finish(result)
        if not is_direct:
            _spread(result, [out])

    def _all_to_all(self, what: str, x: Tensor, sent: list[int], out: Tensor, received: list[int]) -> None:
        """Each member knows only its own parts' sizes, so they first tell each other."""
        size, ranks, header = self.size(), self._channel.ranks, f"{what} of {dtype_name(x.dtype)}"
        telling = _plan(f"the sizes for {header}", STACK, None, 2 * size, torch.int64, size, self.rank())
        rows = self._channel.run(telling, torch.tensor(sent + received, device="cpu")).tolist()
        sizes = tuple(tuple(row[:size]) for row in rows)
        if list(zip(*sizes)) != [tuple(row[size:]) for row in rows]:
            raise mismatch(ranks, [f"{header}, sending {row[:size]} elements and wanting {row[size:]}" for row in rows])
        if len({count for row in sizes for count in row}) == 1:
            self._run(what, Collective("all_to_all", Cut(0), Cut(0)), x, out)
        else:
            self._move(what, _plan_uneven(sizes, x.dtype, self.rank()), x, out)

    def _trade(self, what: str, inputs: Tensors, outputs: Tensors) -> None:
        """An all-to-all of one tensor for each member, and one from each."""
        for parts in (inputs, outputs):
            self._check_parts(what, parts, inputs[0].dtype if inputs else None)
        sent, received = ([part.numel() for part in parts] for parts in (inputs, outputs))
        whole = torch.empty(sum(received), dtype=inputs[0].dtype, device="cpu")
        self._all_to_all(what, _joined(inputs), sent, whole, received)
        _spread(whole, outputs)

    def _only_at(self, position: int | None, x: Tensor) -> Tensors:
        """A part for each member: `x` at `position`, and nothing elsewhere."""
        return [
            x if member == position else torch.empty(0, dtype=x.dtype, device="cpu") for member in range(self.size())
        ]

    def _sizes(self, x: Tensor, rows: Sequence[int]) -> list[int]:
        """The elements in each member's part of `x`, which has that many `rows`, or an equal number."""
        size, length = self.size(), x.shape[0] if x.dim() else 1
        listed = list(rows) or [length // size] * size
        if len(listed) != size or min(listed) < 0 or sum(listed) != length:
            wish = f"as {list(rows)}" if rows else "equally"
            problem = f"cannot split {length} rows {wish} over {size} members; give each a size, and all rows a member"
            self._channel.refuse("all_to_all", ShardValueError(problem))
        return [count * (x.numel() // max(1, length)) for count in listed]

    def _root(self, what: str, opts: Any) -> int:
        """The position of the member that a call sends from or to. torch leaves checking it to the back end."""
        root: int = getattr(opts, "rootRank", opts)
        if not 0 <= root < self.size():
            problem = f"there is no member at position {root}; name one from 0 to {self.size() - 1}"
            self._channel.refuse(what, ShardValueError(problem))
        return root

    def _check_parts(self, what: str, parts: Tensors, dtype: torch.dtype | None) -> None:
        if len(parts) != self.size() or any(part.dtype != dtype for part in parts):
            problem = f"needs a {dtype} tensor for each of the {self.size()} members, got {list(map(_text, parts))}"
            self._channel.refuse(what, ShardValueError(problem))

    def _check_peer(self, peer: int) -> None:
        if peer == self.rank() or not 0 <= peer < self.size():
            raise ShardValueError(
                f"position {self.rank()} of {self.size()} has no peer at position {peer}; name another"
            )


class _Message(PythonWork):
    """A send, or with `receive` a receive into `tensors`, that may not be complete yet."""

    def __init__(
        self,
        mailboxes: Mailboxes,
        is_done: Callable[[], bool],
        peers: list[int],
        header: str,
        seconds: float,
        tensors: Tensors,
        receive: Receive | None = None,
    ) -> None:
        super().__init__()
        self._mailboxes, self._is_done = mailboxes, is_done
        self._peers, self._header, self._seconds = peers, header, seconds
        self._tensors, self._receive = list(tensors), receive
        self._needs_copy = receive is not None and not _is_plain(tensors[0])

    @eager
    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else self._seconds
        self._mailboxes.wait(self._is_done, self._peers, self._header, seconds)
        if self._receive is not None and self._receive.error is not None:
            raise self._receive.error
        if self._receive is not None and self._needs_copy:
            self._needs_copy = False
            with torch.no_grad():
                _spread(self._receive.target, self._tensors)
        return True

    def is_completed(self) -> bool:
        """Raises where `wait` would for a lost peer, or a loop that polls would never end."""
        self._mailboxes.deliver()
        is_over = self._is_done() or self._mailboxes.all_gone(self._peers, self._header) is not None
        return is_over and self.wait()

    def get_future(self) -> Any:
        self.wait()  # nothing else would complete it
        return finished_work(self._tensors).get_future()

    def result(self) -> Tensors:
        return self._tensors

    def source_rank(self) -> int:
        if self._receive is None or self._receive.sender is None:
            raise ShardValueError("only a receive that has been waited for knows its sender")
        return self._receive.sender


@functools.lru_cache(maxsize=4096)
def _plan(
    what: str, collective: Collective, how: str | None, count: int, dtype: torch.dtype, members: int, rank: int
) -> Transfer:
    """The transfer of a flat tensor, under torch's name for the call."""
    if how is not None:
        check_reducible(how, dtype)
    transfer = Transfer(collective, (count,), dtype, members, rank)
    transfer.reduce, transfer.header = how, transfer.header.replace(transfer.op, what, 1)
    return transfer


_plan_uneven = functools.lru_cache(maxsize=256)(UnevenTransfer)


def _listed(tensors: Tensors | Tensor) -> Tensors:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _text(x: Tensor) -> str:
    return f"{dtype_name(x.dtype)} ({x.numel()},)"


def _is_plain(x: Tensor) -> bool:
    """Whether `_flat(x)` is `x`'s own memory, and may be written."""
    is_read_only = x.is_inference() and not torch.is_inference_mode_enabled()
    return is_bytes(x) and not x.is_conj() and not is_read_only


def _flat(x: Tensor) -> Tensor:
    """The values of `x` in order, on the CPU. Autograd does not see writes to them, as with torch's own back ends."""
    if x.layout is not torch.strided:
        raise ShardTypeError('the back end "shm" takes no sparse tensor; pass its to_dense(), or use "gloo"')
    if (tracer := tracer_of(x)) is not None:
        raise ShardError(f'{tracer} cannot follow the back end "shm"; use torch.compile, or "gloo"')
    if _is_plain(x):
        return x.data.view(-1)
    if not x.is_cpu:
        warnings.warn(f'the back end "shm" moves {x.device.type} tensors through the host, which is slow', stacklevel=1)
    return torch.empty(x.shape, dtype=x.dtype, device="cpu").copy_(x).view(-1)


def _joined(parts: Tensors) -> Tensor:
    whole = torch.empty(sum(part.numel() for part in parts), dtype=parts[0].dtype, device="cpu")
    for place, part in zip(whole.split_with_sizes([part.numel() for part in parts]), parts):
        place.view(part.shape).copy_(part)
    return whole


def _spread(whole: Tensor, parts: Tensors) -> None:
    """The inverse of `_joined`."""
    for values, part in zip(whole.split_with_sizes([part.numel() for part in parts]), parts):
        with torch.inference_mode() if part.is_inference() else torch.no_grad():
            (part.data if has_memory(part) else part).copy_(values.view(part.shape))


def _can_fill(transfer: Transfer, source: Tensor, out: Tensor) -> bool:
    """Whether `out` lies apart from `source`, or holds it just where the result has this member's own part."""
    offset = source.data_ptr() - out.data_ptr()
    own = sum(transfer.part(sender, transfer.rank)[0] for sender in range(transfer.rank)) if transfer.join else 0
    if transfer.split is None and offset == own * transfer.itemsize:
        return True
    return not -source.numel() * transfer.itemsize < offset < out.numel() * transfer.itemsize


def _divide(total: Tensor, by: int) -> None:
    if total.dtype is not torch.bool:
        total.div_(by, rounding_mode=None if total.is_floating_point() or total.is_complex() else "trunc")
