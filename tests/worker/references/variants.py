"""A model, and variants of it that are to be held against it."""

import torch
from torch import nn
from torch.nn import functional


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(32))

    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.weight


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.norm, self.down = nn.Linear(16, 32), nn.Linear(16, 32), Norm(), nn.Linear(32, 8)

    def forward(self, x):
        return {"scores": self.down(self.norm(functional.relu(self.gate(x)) * self.up(x)))}


class OtherNorm(Norm):
    def __init__(self, eps):
        super().__init__()
        self.eps = eps

    def forward(self, x):
        return functional.rms_norm(x, [32], self.weight, self.eps)


def reseeded(eps=1e-6):
    torch.rand(1)
    model = Plain()
    model.norm = OtherNorm(eps)
    return model


def wrapped():
    return nn.Sequential(reseeded())


class Joined(nn.Module):
    def __init__(self, same_weights=True, swapped=False):
        super().__init__()
        torch.rand(int(not same_weights))
        plain, self.swapped = Plain(), swapped
        self.both = nn.Parameter(torch.cat([plain.gate.weight, plain.up.weight]).detach())
        self.bias = nn.Parameter(torch.cat([plain.gate.bias, plain.up.bias]).detach())
        self.norm, self.down = plain.norm, plain.down

    def forward(self, x):
        gate, up = functional.linear(x, self.both, self.bias).chunk(2, -1)[:: -1 if self.swapped else 1]
        return self.down(self.norm(functional.relu(gate) * up))


def with_batch_norm():
    model = nn.Sequential(nn.Linear(16, 8), nn.BatchNorm1d(8)).eval()
    model[1].running_var.uniform_(2, 3)
    return model


def folded():
    return nn.Sequential(nn.utils.fusion.fuse_linear_bn_eval(*with_batch_norm()))


def patched(factor):
    Norm.forward = lambda self, x: functional.rms_norm(x, [32], self.weight, 1e-6) * factor
    return Plain()


def quantised():
    return torch.ao.quantization.quantize_dynamic(Plain(), {nn.Linear})


def engine(factor=1.0):
    model = Plain()
    return lambda x: [model(x.detach())["scores"].detach().numpy() * factor]


def two_outputs():
    model = Plain()
    return lambda x: (model(x)["scores"], x * 2)


def softmax(x):
    return x.softmax(-1)


def unnormalised(x):
    return x.exp() / (x.exp().sum(-1, keepdim=True) + 1)


def patched_llama(folder, factor):
    import transformers
    from transformers.models.llama import modeling_llama

    forward = modeling_llama.LlamaMLP.forward
    modeling_llama.LlamaMLP.forward = lambda self, x: forward(self, x) * factor
    torch.rand(1)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig.from_pretrained(folder))
