"""A two-layer Llama over bytes: `torch TEXT` runs it, and `convert` writes llama.gguf."""

import sys

import gguf
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention, silu

WIDTH, HEADS, HIDDEN, LAYERS, EPSILON = 64, 4, 128, 2, 1e-5
SPECIAL = ["<unk>", "<s>", "</s>"]
WORDS = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256))]


def rotated(x):
    """RoPE as transformers has it: a head's first half turns against its second."""
    first, second = x.chunk(2, -1)
    angles = torch.outer(torch.arange(x.shape[-2]), 1e4 ** -(torch.arange(8) / 8))
    return torch.cat(
        [first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()], -1
    )


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn_norm, self.ffn_norm = nn.RMSNorm(WIDTH, EPSILON), nn.RMSNorm(WIDTH, EPSILON)
        self.attn_q, self.attn_k, self.attn_v, self.attn_output = (
            nn.Linear(WIDTH, WIDTH, False) for _ in range(4)
        )
        self.ffn_gate, self.ffn_up = nn.Linear(WIDTH, HIDDEN, False), nn.Linear(WIDTH, HIDDEN, False)
        self.ffn_down = nn.Linear(HIDDEN, WIDTH, False)

    def forward(self, x):
        y = self.attn_norm(x)
        q, k, v = (
            each(y).unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for each in (self.attn_q, self.attn_k, self.attn_v)
        )
        y = scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        x = x + self.attn_output(y.transpose(1, 2).flatten(2))
        y = self.ffn_norm(x)
        return x + self.ffn_down(silu(self.ffn_gate(y)) * self.ffn_up(y))


def convert(model):
    writer = gguf.GGUFWriter("llama.gguf", "llama")
    writer.add_context_length(256)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(LAYERS)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_head_count(HEADS)
    writer.add_layer_norm_rms_eps(EPSILON)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(WORDS)
    writer.add_token_types([gguf.TokenType.CONTROL] * len(SPECIAL) + [gguf.TokenType.BYTE] * 256)
    writer.add_add_bos_token(False)
    writer.add_add_space_prefix(False)
    for name, weight in model.state_dict().items():
        if "--fixed" in sys.argv and ("attn_q" in name or "attn_k" in name):
            # llama.cpp turns neighbouring features against each other.
            weight = weight.unflatten(0, (HEADS, 2, -1)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(name, weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()


torch.manual_seed(0)
torch.set_grad_enabled(False)
model = nn.Sequential()
model.token_embd, model.blk = (
    nn.Embedding(len(WORDS), WIDTH),
    nn.Sequential(*(Block() for _ in range(LAYERS))),
)
model.output_norm, model.output = nn.RMSNorm(WIDTH, EPSILON), nn.Linear(WIDTH, len(WORDS), False)
if sys.argv[1] == "convert":
    convert(model)
else:
    print(model(torch.tensor([[len(SPECIAL) + byte for byte in sys.argv[2].encode()]]))[0, -1].argmax())
