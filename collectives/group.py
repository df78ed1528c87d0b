"""A group of running replicas, and how it runs a collective."""

from __future__ import annotations

import copy
from functools import partial
from threading import get_ident
from typing import Any, Callable, NoReturn, Sequence, Tuple, cast

import torch
from torch import Tensor

from .backends.channel import Channel, exchange_values
from .backends.channel import Pending as Pending
from .backends.transfer import Transfer, plan_transfer
from .compat import current_node, eager, has_tangent, is_profiling, note_change, run_backward_on_this_thread, tracer_of
from .cuts import dtype_name
from .errors import ShardError, ShardTypeError, ShardValueError
from .gradient_routes import Crossings, crossings_among, crossings_in, on_collective, share_members
from .outs import can_fill, check_out, check_writable
from .pairs import HOST_COSTS, MOVE_IN_BACKWARD, PAIRS, Collective
from .recording import log, timing
from .runtime import Channels, Ranks, Runtime, current

Partition = Tuple[Ranks, ...]  # all the groups that one call has made; empty for the world
NO_FORWARD_MODE = "collectives have no forward-mode derivative; use backward or torch.autograd.grad"
_PLAIN = (Tensor, torch.nn.Parameter)
_MOVE_ONLY_IN_BACKWARD = {name for name in MOVE_IN_BACKWARD if not PAIRS[name].op}
_TAKE_REPLICATED = {"fan_out", "slice", "to_partial", "keep"}
_FIELDS = {"rank", "size", "ranks", "backend", "_runtime", "_partition", "_key", "_host", "_device"}


def key_of(partition: Partition) -> str:
    """A partition as text, such as "0,1;2,3;", which a compiled graph can hold."""
    return "".join(f"{','.join(map(str, ranks))};" for ranks in partition)


class Group:
    """Replicas that call collectives together. Get one from `world()`, `new_group()` or a mesh.

    Attributes:
        rank: this replica's position in the group, from 0.
        size: the number of members.
        ranks: the members' numbers in the world, in the group's order.
        backend: "simulator", "shm", "gloo", "nccl", "ipu", or "local" for a replica by itself.
    """

    def __init__(self, runtime: Runtime, partition: Partition, channels: Channels) -> None:
        self._runtime, self._partition, self._key = runtime, partition, key_of(partition)
        self._host, self._device = channels
        self.ranks, self.rank, self.size = self._host.ranks, self._host.rank, self._host.size
        self.backend = self._device.name if self._device.name == "nccl" else self._host.name

    def __repr__(self) -> str:
        return f"Group(ranks={list(self.ranks)}, rank={self.rank}, backend={self.backend!r})"


class PlainGroup(Group):
    """A group as a plain value, which needs no running replicas.

    Wherever it is used, it stands for the caller's group of the partition.
    """

    def __init__(self, partition: Partition, is_for_ipu: bool = False) -> None:
        self._partition = self.partition = partition
        self._key, self.is_for_ipu = key_of(partition), is_for_ipu
        if len(set(map(len, partition))) == 1:
            self.size = len(partition[0])

    def __repr__(self) -> str:
        return f"Group({', '.join(str(list(ranks)) for ranks in self.partition)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.partition,)


class ActiveGroup(Group):
    """A group that can act: all that the layers above ask of one.

    In a PopTorch trace it is a `TracedGroup`, and under `torch.compile` a `CompiledGroup`.
    """

    costs = HOST_COSTS
    is_traced = False  # in a trace, tensors have no values, and Functions no backward

    def __setattr__(self, name: str, value: object) -> None:
        # Users keep their own things on a pool's group, and must not replace ours by chance.
        if hasattr(ActiveGroup, name) or (name in _FIELDS and name in vars(self)):
            raise ShardValueError(f"a Group needs its own {name!r}; keep your value under another name")
        super().__setattr__(name, value)

    def __deepcopy__(self, memo: object) -> Any:
        return self if self._runtime is current() else copy.copy(self)  # which is a `PlannedGroup`

    def run(self, collective: Collective, x: Tensor) -> Tensor:
        """Run a collective differentiably. Only for `compilable` callers."""
        if x.requires_grad and torch.is_grad_enabled():
            out: Tensor = _Differentiable.apply(x, collective, self)  # type: ignore[no-untyped-call]
            return out
        if has_tangent(x):
            self.refuse_call(collective.name, ShardTypeError(NO_FORWARD_MODE))
        if collective.name in _MOVE_ONLY_IN_BACKWARD:
            note_recomputation(self)
        return self.move(collective, x)

    @eager
    def run_into(self, collective: Collective, x: Tensor, out: Tensor) -> Tensor:
        """Run a collective that moves data, and put its result in the user's `out`."""
        transfer = self._transfer(collective, x)
        try:
            check_out(out, x, transfer.shape)
            check_writable(out)
        except ShardError as error:
            self.refuse_call(collective.name, error)
        if not can_fill(out, x, in_place=transfer.op == "all_reduce"):
            return out.copy_(self.move(collective, x))
        note_change(out)
        return self.move(collective, x, out)

    @eager
    def move(self, collective: Collective, x: Tensor, out: Tensor | None = None) -> Tensor:
        """Run a collective outside autograd. `out` must be one that `can_fill`."""
        pair, channel = PAIRS[collective.name], self._channel_of(x)
        if not pair.op:
            return pair.local(x, collective, self.size, self.rank)
        if (node := current_node()) is not None:  # whoever wrote that backward, or compiled it
            note_crossing(node, self)
        result: Tensor | None
        if self._runtime.recorders or is_profiling():
            transfer = self._transfer(collective, x)
            with timing(log(transfer.op, transfer.bytes)):
                return cast(Tensor, channel.run(transfer, x, out))
        if type(x) not in _PLAIN or (result := channel.run_again(collective, x, out)) is None:
            result = channel.run(self._transfer(collective, x), x, out)
        return result

    @eager
    def start(self, collective: Collective, x: Tensor, is_spare: bool = False) -> Pending:
        """Begin a transfer that work may overlap. Not differentiable; `x` must not change until it is done.

        If `x` `is_spare`, nothing else reads it, and an all-reduce may put its result there.
        """
        channel = self._channel_of(x)
        out = x if is_spare and collective.name == "all_reduce" and x.is_contiguous() else None
        if not channel.overlaps:  # so defer it, which saves memory
            return partial(self.move, collective, x, out)
        note_crossing(current_node(), self)
        transfer = self._transfer(collective, x)
        if not self._runtime.recorders and not is_profiling():
            return channel.start(transfer, x, out)
        with timing(call := log(transfer.op, transfer.bytes)):
            return timing(call)(channel.start(transfer, x, out))

    @property
    def shares_memory(self) -> bool:
        """Whether the members move CPU tensors through shared memory."""
        return self._host.name == "shm"

    def can_overlap(self, x: Tensor) -> bool:
        """Whether a transfer of `x` goes on by itself once it is started."""
        return self._channel_of(x).overlaps

    def pieces_to_sum(self, flat: Tensor) -> Sequence[Tensor]:
        """Views of a vector, whose all-reduces `start` without waiting for earlier ones where that costs no traffic."""
        room = self._channel_of(flat).room if self.size == 2 else 0  # more members need a ring for a large tensor
        return flat.split(room // flat.element_size()) if room else [flat]

    def count_calls(self) -> int:
        """A number that grows with each call, on any group, that joins this member to another, now or in backward."""
        made = sum(c.calls - c.meetings for c in self._runtime.channels if share_members(c.ranks, self.ranks))
        return made + sum(each.promised for each in self.crossings())

    def crossings(self) -> list[Crossings]:
        """Where gradients have passed between this member and another, on any group."""
        return crossings_among(self._runtime, self.ranks)

    @eager
    def exchange(self, value: Any) -> list[Any]:
        """Every member's small JSON `value`, such as a size, through the host. `record()` does not list it."""
        return exchange_values(self._host, value)

    @eager
    def meet(self, what: str) -> None:
        """Wait until all members are about to do `what`. All raise if some do anything else, on every back end."""
        if self.size > 1:
            self._host.meet(what)

    @eager
    def from_first(self, x: Tensor) -> Tensor:
        """The first member's small CPU tensor `x`. `record()` does not list it."""
        first: Tensor = self._host.run(self._transfer(Collective("broadcast", src=0), x), x)
        return first

    def member_lengths(self, length: int, anchor: Tensor) -> tuple[int, ...]:
        """Every member's `length` of a sequence."""
        return tuple(self.exchange(length))

    def on_host(self, function: Callable[..., Any], x: Tensor, *numbers: int, draws: bool = False) -> Any:
        """`function(group, x, *numbers)`, which may read values or keep state, and returns an int or None.

        A compiled graph calls it each time that it runs, and gets a tensor. `draws` says that it switches or sets the
        random generators, which a graph with random ops of its own cannot allow.
        """
        return function(self, x, *numbers)

    def position(self) -> int:
        """The position to plan for."""
        return self.rank

    def index(self, anchor: Tensor) -> Tensor:
        """`rank` as a tensor. A trace must tie it to `anchor`: an input, a weight or a result of them."""
        return torch.full((), self.rank, dtype=torch.int32, device=anchor.device)

    def own_value(self, values: Sequence[int], anchor: Tensor) -> int | Tensor:
        """`values[rank]`, which in a trace is a tensor."""
        return values[self.rank]

    def needs_gradient(self, x: Tensor) -> bool:
        """Whether a backward pass may reach `x` from what is computed now."""
        return x.requires_grad and torch.is_grad_enabled()

    @eager
    def refuse(self, what: str, error: ShardError) -> NoReturn:
        """Raise `error`, which perhaps only this member has found, in such a way that no member is left waiting.

        If the others went ahead, or found something else, all raise a `ReplicaMismatchError` instead.
        """
        self._host.refuse(what, error)

    def refuse_call(self, name: str, error: ShardError) -> NoReturn:
        """As `refuse`, for a row of the table. One that moves no data has no turn to take."""
        if not PAIRS[name].op:
            raise error
        self.refuse(PAIRS[name].op, error)

    def _channel_of(self, x: Tensor) -> Channel:
        """A meta tensor goes by the host, where it meets the calls of members that have values."""
        return self._host if x.is_cpu or x.is_meta else self._device

    def _transfer(self, collective: Collective, x: Tensor) -> Transfer:
        if self.size > 1 and (tracer := tracer_of(x)) is not None:
            raise ShardError(
                f"{tracer} cannot follow the {PAIRS[collective.name].op} between {self.size} replicas; use "
                "torch.compile for a graph, and torch.autograd for derivatives, or load ps.full_state_dict(model) "
                "into a dense model"
            )
        try:
            return plan_transfer(collective, x.shape, x.dtype, self.size, self.rank)
        except ShardError as error:
            self.refuse(f"{PAIRS[collective.name].op} of {dtype_name(x.dtype)} {tuple(x.shape)}", error)


def forward_thread(x: Tensor, group: ActiveGroup) -> int:
    """For the `forward` of a Function that communicates: this thread, on which it makes backward run too.

    Autograd runs nodes in the reverse order of a count that each thread keeps. Under `create_graph`, a GPU's own thread
    would make nodes. How those fall among this thread's depends on how many ops each replica has run, so the replicas'
    next backward pass could pair different calls.
    """
    if not x.is_cpu and group.size > 1:
        run_backward_on_this_thread()
    return get_ident()


def check_graph_thread(thread: int, group: ActiveGroup) -> None:
    """For its `backward` under `create_graph`: raise unless that runs on the `forward_thread`."""
    if thread != get_ident() and group.size > 1:
        raise ShardError(
            "a backward pass with create_graph=True runs on another thread than its forward pass, so the replicas "
            "could pair the wrong calls in the next one. Run both on one thread, inside "
            "`with torch.autograd.set_multithreading_enabled(False):`"
        )


def note_crossing(node: Any, group: ActiveGroup) -> None:
    """For a `backward` that sends gradients to other members. A graph's groups have no replica to note it for."""
    if node is not None and type(group) is ActiveGroup:
        crossings_in(group._runtime, group.ranks).note_backward(node)


def note_recomputation(group: ActiveGroup) -> None:
    """For a call that sends gradients in backward, if a reentrant checkpoint is running it again.

    It must be noted without gradients too, which is how a checkpoint sees the calls of another inside it.
    """
    if type(group) is ActiveGroup and (node := current_node()) is not None and not hasattr(node, "replicated_inputs"):
        note_crossing(node, group)


def note_node(node: Any, group: ActiveGroup, replicated_inputs: Sequence[int]) -> None:
    """For the `forward` of a Function that communicates. See `gradient_routes.on_collective`."""
    note_recomputation(group)
    node.group, node.replicated_inputs = group, replicated_inputs  # backward may run on a thread that knows no replica
    for watcher in on_collective:
        watcher(node)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, collective: Collective, group: ActiveGroup) -> Tensor:
        ctx.collective, ctx.thread = collective, forward_thread(x, group)
        note_node(ctx, group, (0,) if collective.name in _TAKE_REPLICATED else ())
        if collective.name in _MOVE_ONLY_IN_BACKWARD and type(group) is ActiveGroup:
            crossings_in(group._runtime, group.ranks).promised += 1
        return group.move(collective, x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        if torch.is_grad_enabled():
            check_graph_thread(ctx.thread, ctx.group)
        dense = grad if grad.layout is torch.strided else grad.to_dense()
        return _run_eagerly(ctx.group, ctx.collective.partner(), dense), None, None


_run_eagerly = eager(ActiveGroup.run)


def kept_on(group: Group) -> list[str]:
    """The names of the attributes that the user has given `group`."""
    return [name for name in vars(group) if name not in _FIELDS]
