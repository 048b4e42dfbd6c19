"""A small GPT."""

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention


class Layer(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.attention_in = nn.Sequential(
            nn.LayerNorm(width, bias=False), nn.Linear(width, 3 * width, bias=False)
        )
        self.attention_out = nn.Linear(width, width, bias=False)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width, bias=False),
            nn.Linear(width, 4 * width, bias=False),
            nn.GELU(),
            nn.Linear(4 * width, width, bias=False),
        )

    def forward(self, x):
        # Each is (batch, head, position, channel).
        query, key, value = self.attention_in(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, vocabulary, context, width, layers, heads):
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        nn.init.normal_(self.tokens.weight, std=0.1)
        self.positions = nn.Parameter(0.1 * torch.randn(context, width))
        self.layers = nn.Sequential(*(Layer(width, heads) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width, bias=False), nn.Linear(width, vocabulary, bias=False))

    def forward(self, tokens):
        return self.head(self.layers(self.tokens(tokens) + self.positions[: tokens.shape[1]]))

    @torch.no_grad()
    def generate(self, tokens, length, temperature=0.7):
        """Continues a list of tokens."""
        for _ in range(length):
            recent = torch.tensor([tokens[-len(self.positions) :]], device=self.positions.device)
            chances = (self(recent)[0, -1] / temperature).softmax(dim=0)
            tokens = [*tokens, torch.multinomial(chances, 1).item()]
        return tokens
