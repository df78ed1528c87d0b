"""PopTorch's optimizers. They only carry settings and saved state: the executor steps its own, out of sight."""

import inspect
import math

import torch


class VariableAttributes:
    """The settings that may change after compiling. At first they are those that the constructor was given."""

    def __init__(self, names):
        self._names = set(names)

    def isConstant(self, attr):
        return attr not in self._names

    def markAsVariable(self, attr):
        self._names.add(attr)


class Optimizer:
    def __init__(self, params, *args, loss_scaling=None, accum_type=None, max_grad_norm=None, **settings):
        if max_grad_norm is not None and isinstance(self, torch.optim.RMSprop):
            raise TypeError("RMSprop takes no max_grad_norm")
        settings = {k: v for k, v in settings.items() if v is not None}
        super().__init__(params, *args, **settings)
        self.variable_attrs = VariableAttributes(
            [*list(inspect.signature(super().__init__).parameters)[1:][: len(args)], *settings]
        )
        self.loss_scaling = loss_scaling or 1.0  # undone before the update, so it changes nothing here
        self.accum_type = accum_type or torch.float32
        self.max_grad_norm = math.inf if max_grad_norm is None else max_grad_norm
        self.ipu_state, self.host_state_is_dirty, self.ipu_state_is_dirty = None, False, False

    def state_dict(self):
        return self.get_state_dict()

    def get_state_dict(self):
        return {"ipu_state": self.ipu_state, **torch.optim.Optimizer.state_dict(self)}

    def load_state_dict(self, state):
        torch.optim.Optimizer.load_state_dict(self, state)
        if "ipu_state" not in state:
            raise RuntimeError("only IPU optimizer states can be loaded onto the IPU")
        self.ipu_state, self.host_state_is_dirty, self.ipu_state_is_dirty = state["ipu_state"], False, True


class SGD(Optimizer, torch.optim.SGD):
    def __init__(self, params, lr, *args, use_combined_accum=False, **settings):
        super().__init__(params, lr, *args, **settings)
        self.use_combined_accum = use_combined_accum


class Adam(Optimizer, torch.optim.Adam):
    pass


class AdamW(Optimizer, torch.optim.AdamW):
    pass


class RMSprop(Optimizer, torch.optim.RMSprop):
    pass


class LAMB(Optimizer, torch.optim.Optimizer):
    """Accepted, but its update is not modelled."""

    def __init__(self, params, lr=1e-3):
        super().__init__(params, {"lr": lr})

    def step(self, closure=None):
        raise NotImplementedError("the double does not model LAMB's update")


# What PopART's optimizers read of a group. Other keys, such as `maximize`, are ignored.
SETTINGS = {
    torch.optim.SGD: ("lr", "momentum", "dampening", "weight_decay", "nesterov"),
    torch.optim.AdamW: ("lr", "betas", "eps", "weight_decay"),
    torch.optim.Adam: ("lr", "betas", "eps", "weight_decay"),
    torch.optim.RMSprop: ("lr", "alpha", "eps", "weight_decay", "momentum", "centered"),
    LAMB: ("lr",),
}


def kind_of(optimizer):
    kinds = [kind for kind in SETTINGS if isinstance(optimizer, kind)]
    assert kinds, f"unsupported optimizer {type(optimizer).__name__}"
    if any(group.get("amsgrad") for group in optimizer.param_groups):
        raise ValueError("amsgrad is not supported")
    return kinds[0]


def constants(optimizer):
    """The settings of each group that PopART compiles in. Of torch's own optimizers, the double models none."""
    marks = getattr(optimizer, "variable_attrs", None)
    keys = [key for key in SETTINGS[kind_of(optimizer)] if marks and marks.isConstant(key)]
    return [{key: group[key] for key in keys} for group in optimizer.param_groups]
