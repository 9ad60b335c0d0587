"""Bugs in the models of transformers, peft, timm and diffusers."""

import driver
import torch
from driver import SMALL, with_weights
from torch import nn

torch.manual_seed(0)


def noise(*shape):
    return torch.from_numpy(driver.noise(*shape))


def tokens(*shape):
    return torch.from_numpy(driver.tokens(*shape))


@torch.no_grad()
def future_tokens(variant):
    """`good` has eager attention, and the others SDPA."""
    from transformers import DogeConfig, DogeForCausalLM

    config = DogeConfig(**SMALL, attn_implementation="eager" if variant == "good" else "sdpa")
    return with_weights(DogeForCausalLM(config)).eval()(tokens(2, 10)).logits.numpy()


@torch.no_grad()
def cached_position(variant):
    """`good` generates without a cache."""
    from transformers import FSMTConfig, FSMTForConditionalGeneration

    sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 64}
    sizes = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    config = FSMTConfig(src_vocab_size=64, tgt_vocab_size=64, d_model=32, max_position_embeddings=32, **sizes)
    model = FSMTForConditionalGeneration(config).eval()
    with_weights(model.model.encoder.layers), with_weights(model.model.decoder.layers)
    model.model.encoder.embed_tokens.load_state_dict({"weight": noise(64, 32) / 6})
    model.model.decoder.embed_tokens.load_state_dict({"weight": noise(64, 32) / 6})
    model.model.decoder.output_projection.load_state_dict({"weight": noise(64, 32) / 6})
    source = tokens(1, 7)
    if variant == "good":  # FSMT's own `generate` has no causal mask without a cache
        encoded, text, logits = model.model.encoder(source), torch.tensor([[config.eos_token_id]]), []
        for _ in range(4):
            output = model(source, encoder_outputs=encoded, decoder_input_ids=text, use_cache=False)
            logits.append(output.logits[:, -1])
            text = torch.cat([text, logits[-1].argmax(-1, keepdim=True)], 1)
        return torch.cat(logits).numpy()
    generated = model.generate(
        source, max_new_tokens=4, output_logits=True, return_dict_in_generate=True, num_beams=1
    )
    return torch.cat(generated.logits).numpy()


@torch.no_grad()
def unmasked_padding(variant):
    """`good` has the prompt alone, and the others pad it on the left."""
    from transformers import Qwen3_5ForCausalLM, Qwen3_5TextConfig

    config = Qwen3_5TextConfig(
        **SMALL,
        head_dim=16,
        layer_types=["linear_attention", "full_attention"],
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=8,
        linear_value_head_dim=8,
    )
    model = with_weights(Qwen3_5ForCausalLM(config)).eval()
    prompt = nn.functional.pad(tokens(1, 7), (0 if variant == "good" else 3, 0))
    mask = (prompt != 0).long()
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    return model(prompt, attention_mask=mask, position_ids=positions).logits[:, -7:].numpy()


@torch.no_grad()
def rotary_layout(variant):
    """Only the release differs: `good` is the one before the regression."""
    from transformers.models.qwen2_5_omni import configuration_qwen2_5_omni, modeling_qwen2_5_omni

    config = configuration_qwen2_5_omni.Qwen2_5OmniDiTConfig(
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        head_dim=16,
        emb_dim=16,
        num_embeds=64,
        mel_dim=8,
        enc_emb_dim=8,
        enc_dim=8,
        enc_channels=[8, 8, 8, 8, 24],
        enc_attention_channels=4,
        enc_se_channels=4,
        attn_implementation="sdpa",
    )
    model = with_weights(modeling_qwen2_5_omni.Qwen2_5OmniToken2WavDiTModel(config)).eval()
    return model(noise(1, 12, 8), noise(1, 10, 8), noise(1, 12, 8), tokens(1, 6), torch.tensor(0.3)).numpy()


def double_softmax(variant):
    """Only the release differs. The result is the gradient that the balancing loss gives to a router."""
    from transformers import MixtralConfig, MixtralForCausalLM

    model = with_weights(MixtralForCausalLM(MixtralConfig(**SMALL, num_local_experts=4)))
    text = tokens(2, 10)
    model(text, labels=text, output_router_logits=True).loss.backward()
    return model.model.layers[0].mlp.gate.weight.grad.numpy()


@torch.no_grad()
def dora_unmerge(variant):
    """The adapter is turned off. `good` never merged it."""
    from peft import LoraConfig, get_peft_model
    from transformers import GPT2Config, GPT2LMHeadModel

    base = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_positions=16, n_embd=32, n_layer=2, n_head=4))
    adapter = LoraConfig(target_modules=["attn.c_proj"], r=4, use_dora=True, fan_in_fan_out=True)
    model = with_weights(get_peft_model(base, adapter)).eval()
    if variant != "good":
        model.merge_adapter()
    with model.disable_adapter():
        return model(tokens(2, 10)).logits.numpy()


@torch.no_grad()
def unfused_scale(variant):
    """`good` has fused attention."""
    from timm.layers import Attention2d, ClassifierHead, ConvNormAct, set_fused_attn

    set_fused_attn(variant == "good")
    net = nn.Sequential()
    net.stem, net.attention = ConvNormAct(3, 32, 3, stride=2), Attention2d(32, num_heads=2)
    net.mix, net.head = ConvNormAct(32, 32, 3), ClassifierHead(32, 10)
    return with_weights(net).eval()(noise(2, 3, 12, 12)).numpy()


@torch.no_grad()
def ancestral_sigma(variant):
    """No release mends this, so `healthy` keeps the sigmas in float64."""
    from diffusers import EulerAncestralDiscreteScheduler, UNet2DModel

    net = UNet2DModel(
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=4,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    with_weights(net).eval()
    scheduler = EulerAncestralDiscreteScheduler(beta_schedule="squaredcos_cap_v2")
    scheduler.set_timesteps(4)
    if variant != "bad":
        scheduler.sigmas = scheduler.sigmas.double()
    picture = noise(1, 3, 8, 8) * scheduler.init_noise_sigma
    for time in scheduler.timesteps:
        predicted = net(scheduler.scale_model_input(picture, time), time).sample
        picture = scheduler.step(predicted, time, picture).prev_sample
    return picture.numpy()


if __name__ == "__main__":
    driver.run_variant(globals())
