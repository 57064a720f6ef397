"""Models that choose their own precision, keep tensors in globals, or insist on a device."""

import torch
from torch import nn

SCRATCH: dict[str, torch.Tensor] = {}


class Mixed(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how = how
        self.inner, self.head = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32)), nn.Linear(32, 8)

    def forward(self, x):
        on_the_target = x.dtype is not torch.float64
        if self.how in ("autocast", "autocast on the target"):
            with torch.autocast(x.device.type, torch.bfloat16, enabled=self.how == "autocast" or on_the_target):
                return self.head(self.inner(x)).float()
        if self.how == "autocast off":
            with torch.autocast(x.device.type, torch.bfloat16, enabled=False):
                return self.head(self.inner(x))
        hidden = self.inner(x)
        if self.how == "bfloat16":
            hidden = hidden.bfloat16().tanh().float()
        elif self.how == "legacy":
            hidden = hidden.type(torch.HalfTensor).tanh().type("torch.FloatTensor")
        elif self.how == "to fp16":
            hidden = hidden.to(dtype=torch.float16).tanh().to(x.dtype)
        elif self.how == "as it comes":
            hidden = hidden.tanh()
            hidden = hidden.to(hidden.dtype).to(x.dtype)
        return self.head(hidden)


class Scratch(nn.Linear):
    def __init__(self, how, device="cpu"):
        super().__init__(32, 32)
        self.how = how
        SCRATCH[how] = torch.zeros(16, 32, device=device)

    def forward(self, x):
        room, hidden = SCRATCH[self.how], super().forward(x)
        with torch.inference_mode(self.how == "inference"), torch.no_grad():
            if self.how == "out":
                torch.mul(hidden, 2, out=room)
            elif self.how == "items":
                room[:8], room[8:] = hidden[8:], hidden[:8]
            elif self.how == "views":
                for part, values in zip(room.T.chunk(2), hidden.T.chunk(2), strict=True):
                    part.copy_(values)
            elif self.how == "foreach":
                torch._foreach_copy_([room], [hidden])
            elif self.how == "counts":
                room += 1
            else:
                room.zero_().add_(hidden)
        return room if self.how == "returned" else room * hidden


class Insisting(nn.Linear):
    def __init__(self, how, size=32):
        super().__init__(32, size)
        self.how = how
        self.scripted = torch.jit.script(_float32_only) if how == "script" else None

    def forward(self, x):
        if self.how == "script":
            x = self.scripted(x)
        elif self.how == "device" and x.dtype is torch.float64:
            torch.cuda.device(x.device)
        elif self.how == "cuda":
            assert x.is_cuda
        elif self.how == "assert":
            assert x.dtype is torch.float32
        return super().forward(x)


def _float32_only(x):
    if x.dtype != torch.float32:
        raise ValueError("float32 only")
    return x


class Differentiating(nn.Module):
    """It runs a backward pass of its own."""

    def __init__(self, how):
        super().__init__()
        self.how, self.net = how, nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 4))

    def forward(self, x):
        probe = x.detach().clone().requires_grad_()
        with torch.enable_grad():
            (own := self.net(probe)).square().mean().backward()
        if self.how == "cleared":
            self.zero_grad()
        if self.how == "read":
            x = x + self.net[0].bias.grad
        return own.detach() if self.how == "only" else self.net(x + probe.grad)
