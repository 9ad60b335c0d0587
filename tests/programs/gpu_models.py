"""The models of gpu_job.py. Their weights are drawn on the CPU, so every device gets the same."""

import torch
from torch import nn
from torch.nn import functional

VOCABULARY, WIDTH, HEADS = 96, 64, 2


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.feed_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.project, self.merge = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.widen, self.narrow = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.scale = (WIDTH // HEADS) ** -0.5
        self.activation = functional.gelu
        self.softmax = None  # with one, attention is spelled out

    def attend(self, query, key, value):
        if self.softmax:
            return self.softmax(query @ key.mT * self.scale) @ value
        return functional.scaled_dot_product_attention(query, key, value, is_causal=True, scale=self.scale)

    def forward(self, x):
        parts = self.project(self.attention_norm(x)).chunk(3, -1)
        attended = self.attend(*(part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts))
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        hidden = self.activation(self.widen(self.feed_norm(x)))
        return x + self.narrow(hidden)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.Sequential(Layer(), Layer(), Layer())
        self.last_norm, self.logits = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        return self.logits(self.last_norm(self.layers(self.embedding(tokens))))


class Stage(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.convolution, self.norm = nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs)

    def forward(self, x):
        return torch.max_pool2d(self.norm(self.convolution(x)).relu(), 2)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.stages = nn.Sequential(Stage(3, 32), Stage(32, 64), Stage(64, 64))
        self.classes = nn.Linear(64, 10)

    def forward(self, pictures):
        return self.classes(self.stages(pictures).mean((2, 3)))
