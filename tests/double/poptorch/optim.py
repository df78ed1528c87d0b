"""PopTorch's optimizers. They only carry settings: the executor steps its own, out of the host's sight."""

import math

import torch


class Optimizer:
    def __init__(self, params, *args, loss_scaling=None, accum_type=None, max_grad_norm=None, **settings):
        super().__init__(params, *args, **{k: v for k, v in settings.items() if v is not None})
        self.loss_scaling = loss_scaling or 1.0  # undone before the update, so it changes nothing here
        self.accum_type = accum_type or torch.float32
        self.max_grad_norm = math.inf if max_grad_norm is None else max_grad_norm


class SGD(Optimizer, torch.optim.SGD):
    def __init__(self, params, lr, *args, **settings):
        super().__init__(params, lr, *args, **settings)


class Adam(Optimizer, torch.optim.Adam):
    pass


class AdamW(Optimizer, torch.optim.AdamW):
    pass
