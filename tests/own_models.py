"""Models as people write them by hand, in the manner of nanoGPT, gpt-fast and timm."""

import math

import torch
import torch.nn.functional as F
from torch import nn

WORDS = 53


def mlp(width, hidden):
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Dropout(0.1), nn.Linear(hidden, width))


class Residual(nn.Module):
    def __init__(self, attn, width):
        super().__init__()
        self.ln1, self.attn, self.ln2, self.mlp = nn.LayerNorm(width), attn, nn.LayerNorm(width), mlp(width, 4 * width)

    def forward(self, x):
        x = x + self.attn(self.ln1(x))
        return x + self.mlp(self.ln2(x))


class CausalAttention(nn.Module):
    """Has a fused layer, a mask in a buffer, and takes its width from both an attribute and its input."""

    def __init__(self, width, heads):
        super().__init__()
        self.c_attn, self.c_proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.n_head, self.n_embd, self.drop = heads, width, nn.Dropout(0.1)
        self.register_buffer("visible", torch.ones(1, 1, 16, 16).tril())

    def scale(self, width):
        return 1 / math.sqrt(width // self.n_head)

    def forward(self, x):
        batch, length, width = x.size()
        parts = self.c_attn(x).split(self.n_embd, dim=2)
        q, k, v = (part.view(batch, length, self.n_head, width // self.n_head).transpose(1, 2) for part in parts)
        scores = (q @ k.mT * self.scale(width)).masked_fill(self.visible[..., :length, :length] == 0, -math.inf)
        mixed = self.drop(scores.softmax(-1)) @ v
        return self.drop(self.c_proj(mixed.transpose(1, 2).contiguous().view(batch, length, width)))


class SmallGPT(nn.Module):
    def __init__(self, width=24, heads=6, layers=2):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(WORDS, width), nn.Embedding(16, width)
        self.blocks = nn.ModuleList(Residual(CausalAttention(width, heads), width) for _ in range(layers))
        self.ln, self.head = nn.LayerNorm(width), nn.Linear(width, WORDS, bias=False)
        self.head.weight = self.wte.weight

    def forward(self, ids, labels=None):
        x = self.wte(ids) + self.wpe(torch.arange(ids.shape[1], device=ids.device))
        for block in self.blocks:
            x = block(x)
        logits = self.head(self.ln(x))
        return logits if labels is None else F.cross_entropy(logits.flatten(0, 1), labels.flatten())

    def generate(self, ids, count):
        for _ in range(count):
            ids = torch.cat([ids, self(ids)[:, -1:].argmax(-1)], 1)
        return ids


class Cache(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.register_buffer("keys", torch.zeros(shape))
        self.register_buffer("values", torch.zeros(shape), persistent=False)

    def update(self, positions, k, v):
        self.keys[:, :, positions], self.values[:, :, positions] = k, v
        return self.keys, self.values


def rotate(x, turns):
    pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous())
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(turns), turns)[:, None]).flatten(-2)


class GroupedAttention(nn.Module):
    """Groups of query heads share a key. It has a slope and a sink for each head, and may have a cache."""

    def __init__(self, width, heads, groups):
        super().__init__()
        self.n_head, self.n_groups, self.head_dim, self.dim, self.cache = heads, groups, width // heads, width, None
        self.wqkv, self.wo = nn.Linear(width, (heads + 2 * groups) * self.head_dim, False), nn.Linear(width, width)
        self.sinks = nn.Parameter(torch.randn(heads))
        self.register_buffer("slopes", 0.5 ** torch.arange(1.0, heads + 1))

    def forward(self, x, turns, positions):
        kv = self.n_groups * self.head_dim
        q, k, v = (t.unflatten(-1, (-1, self.head_dim)) for t in self.wqkv(x).split([self.dim, kv, kv], -1))
        q, k, v = (t.transpose(1, 2) for t in (rotate(q, turns), rotate(k, turns), v))
        if self.cache is not None:
            k, v = self.cache.update(positions, k, v)
        k, v = (t.repeat_interleave(self.n_head // self.n_groups, 1) for t in (k, v))
        ahead = torch.arange(k.shape[2], device=x.device) - positions[:, None]
        scores = (q @ k.mT / self.head_dim**0.5 + self.slopes[:, None, None] * ahead).masked_fill(ahead > 0, -math.inf)
        sinks = self.sinks.view(1, -1, 1, 1).expand(*scores.shape[:-1], 1)
        return self.wo((torch.cat([scores, sinks], -1).softmax(-1)[..., :-1] @ v).transpose(1, 2).flatten(2))


class GatedBlock(nn.Module):
    def __init__(self, width, heads, groups):
        super().__init__()
        self.attn, self.ln1, self.ln2 = GroupedAttention(width, heads, groups), nn.LayerNorm(width), nn.LayerNorm(width)
        self.w1, self.w3, self.w2 = nn.Linear(width, 70), nn.Linear(width, 70), nn.Linear(70, width)

    def forward(self, x, *place):
        x = x + self.attn(self.ln1(x), *place)
        return x + self.w2(F.silu(self.w1(hidden := self.ln2(x))) * self.w3(hidden))


class FastLlama(nn.Module):
    def __init__(self, width=24, heads=6, groups=3):
        super().__init__()
        self.embed, self.ln, self.out = nn.Embedding(WORDS, width), nn.LayerNorm(width), nn.Linear(width, WORDS)
        self.blocks = nn.ModuleList(GatedBlock(width, heads, groups) for _ in range(2))
        self.register_buffer("turns", torch.arange(16.0)[:, None] * 0.3 ** torch.arange(width // heads // 2))

    def with_caches(self, batch):
        for block in self.blocks:
            block.attn.cache = Cache(batch, block.attn.n_groups, 16, block.attn.head_dim)
        return self

    def forward(self, ids, positions=None):
        positions = torch.arange(ids.shape[1], device=ids.device) if positions is None else positions
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x, self.turns[positions], positions)
        return self.out(self.ln(x))

    def generate(self, ids, count):
        new, positions = ids, torch.arange(ids.shape[1])
        for _ in range(count):
            new, positions = self(new, positions)[:, -1:].argmax(-1), positions[-1:] + 1
            ids = torch.cat([ids, new], 1)
        return ids


class NormedAttention(nn.Module):
    """All heads share the norms of the queries and the keys."""

    def __init__(self, width, heads):
        super().__init__()
        self.num_heads, self.head_dim = heads, width // heads
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.q_norm, self.k_norm = nn.LayerNorm(self.head_dim), nn.LayerNorm(self.head_dim)

    def forward(self, x):
        batch, length, width = x.shape
        q, k, v = self.qkv(x).reshape(batch, length, 3, self.num_heads, self.head_dim).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(self.q_norm(q), self.k_norm(k), v, dropout_p=0.1 * self.training)
        return self.proj(mixed.transpose(1, 2).reshape(batch, length, width))


class SmallViT(nn.Module):
    def __init__(self, width=24):
        super().__init__()
        self.patches, self.head = nn.Conv2d(3, width, 4, 4), nn.Linear(width, 5)
        self.blocks = nn.Sequential(*(Residual(NormedAttention(width, 6), width) for _ in range(2)))

    def forward(self, images):
        return self.head(self.blocks(self.patches(images).flatten(2).mT).mean(1))


class ConvPair(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.time = nn.Conv2d(3, 20, 3, padding=1, padding_mode="reflect"), nn.Linear(5, 20)
        self.norm, self.conv2 = nn.GroupNorm(5, 20), nn.Conv2d(20, 3, 3, stride=2)

    def forward(self, x, time):
        return self.conv2(F.silu(self.norm(self.conv1(x) + self.time(time)[..., None, None])))


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


IDS = torch.randint(WORDS, (2, 5), generator=torch.Generator().manual_seed(0))
MODELS = {
    "gpt": (SmallGPT, (IDS,)),
    "llama": (FastLlama, (IDS,)),
    "vit": (SmallViT, (noise(2, 3, 8, 12),)),
    "convolutions": (ConvPair, (noise(2, 3, 7, 5), noise(2, 5))),
}


def seeded(make):
    torch.manual_seed(0)
    return make()
