"""Tiny models of transformers' architectures, their inputs, and the split into two halves."""

from __future__ import annotations

import hashlib
import inspect
import math
from typing import Any

import numpy as np
import torch
import transformers
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import model_type_to_module_name

# These have shaped dbgext, so they are never held out.
KNOWN = ("llama", "gpt2", "bert", "t5", "whisper", "vit", "mixtral", "mamba", "resnet", "distilbert", "qwen3")
TOKENS = 12
VOCABULARY = 120
_MOST_PARAMETERS = 1_500_000
_HEADS = (
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_CTC_MAPPING_NAMES,
    modeling_auto.MODEL_MAPPING_NAMES,
)
# The most that each of a configuration's numbers may be.
_SIZES = {
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace n_shared_experts num_shared_experts",
    2: """num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers
        num_encoder_layers depth num_key_value_heads num_kv_heads num_experts_per_tok moe_topk top_k moe_k
        linear_num_key_heads num_conv_pos_embedding_groups""",
    4: """num_attention_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads
        num_encoder_attention_heads num_decoder_attention_heads attention_heads num_experts num_local_experts
        n_routed_experts moe_num_experts linear_num_value_heads encoder_num_attention_heads
        decoder_num_attention_heads encoder_num_key_value_heads decoder_num_key_value_heads""",
    8: """sliding_window attention_chunk_size chunk_size mamba_chunk_size state_size mamba_d_state rotary_dim
        ssm_state_size qk_rope_head_dim qk_nope_head_dim time_step_rank mamba_dt_rank mamba_n_heads
        mamba_num_heads patch_size num_conv_pos_embeddings local_attention attention_window""",
    16: """head_dim d_kv d_head v_head_dim qk_head_dim kv_channels linear_key_head_dim linear_value_head_dim
        mamba_d_head mamba_head_dim num_mel_bins max_source_positions attention_head_dim""",
    32: "kv_lora_rank q_lora_rank image_size",
    48: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        expert_ffn_hidden_size""",
    64: """hidden_size d_model n_embd embed_dim dim emb_dim embedding_size word_embed_proj_dim embedding_dim
        pooler_hidden_size attention_hidden_size lru_width output_hidden_size input_embedding_size
        output_embedding_size max_position_embeddings n_positions max_target_positions""",
    96: """intermediate_size ffn_dim d_ff n_inner encoder_ffn_dim decoder_ffn_dim hidden_dim ffn_hidden_size
        d_inner dff intermediate_size_mlp dense_intermediate_size mlp_dim""",
    VOCABULARY: "vocab_size decoder_vocab_size src_vocab_size tgt_vocab_size entity_vocab_size",
}
_MOST = {name: most for most, names in _SIZES.items() for name in names.split()}
_STAGE_WIDTHS = ("hidden_sizes", "embed_dims", "conv_dim", "embed_dim")
_STAGE_DEPTHS = ("depths", "num_blocks")


def is_held_out(name: str) -> bool:
    """Return whether an architecture belongs to the half that is used only to report a score."""
    package = model_type_to_module_name(name)  # the parts of a model share its source, and so its half
    return package not in KNOWN and hashlib.sha256(package.encode()).digest()[0] % 2 == 1


def names() -> list[str]:
    """Return every architecture's model type."""
    return sorted(modeling_auto.MODEL_MAPPING_NAMES)


def model_class(name: str) -> Any:
    """Return the architecture's model, with its usual head."""
    found = next(table[name] for table in _HEADS if name in table)
    return getattr(transformers, found if isinstance(found, str) else found[0])


def _shrunk(defaults: dict[str, Any], is_staged: bool) -> dict[str, Any]:
    """Return the settings that make a configuration tiny."""
    layers = defaults.get("num_hidden_layers")
    small: dict[str, Any] = {}
    for key, value in defaults.items():
        if type(value) is int and key.endswith(("_token_id", "_index")) and value >= VOCABULARY:
            small[key] = 2
        elif type(value) is int and is_staged and key in ("image_size", "embed_dim"):
            small[key] = min(value, 64 if key == "image_size" else 24)
        elif type(value) is int and value > _MOST.get(key, math.inf):
            small[key] = _MOST[key]
        elif isinstance(value, (list, tuple)) and value:
            if key in _STAGE_DEPTHS:
                small[key] = [min(depth, 2 if stage == 0 else 1) for stage, depth in enumerate(value)]
            elif key in _STAGE_WIDTHS:
                small[key] = [max(width // 8, 8) for width in value]
            elif len(value) == layers and not is_staged:  # one layer of each of two types
                small[key] = [value[0], next((item for item in value if item != value[0]), value[0])]
    if defaults.get("head_dim", 0) is None:
        small["head_dim"] = _MOST["head_dim"]
    if "kv_lora_rank" in defaults:  # latent attention has as many key heads as query heads
        small["num_key_value_heads"] = _MOST["num_attention_heads"]
        small.pop("head_dim", None)
    return small


def tiny_settings(name: str) -> dict[str, Any]:
    """Return the arguments of a tiny configuration. Raise an exception if the recipe does not fit."""
    model = model_class(name)
    if model.__module__.split(".")[-2] != model_type_to_module_name(name):
        raise ValueError("it is another name for another architecture")
    if {"text_config", "vision_config", "audio_config"} & {*model.config_class.sub_configs}:
        raise ValueError("it is made of several models")
    defaults = model.config_class().to_dict()
    settings = _shrunk(defaults, any(key in defaults for key in _STAGE_DEPTHS))
    if model.__name__.endswith("Classification"):
        settings["num_labels"] = 10
    with torch.device("meta"):
        size = sum(weight.numel() for weight in model(model.config_class(**settings)).parameters())
    if size > _MOST_PARAMETERS:
        raise ValueError(f"it still has {size} parameters")
    return settings


def draw_weights(model: torch.nn.Module) -> None:
    """Give a model weights that keep its activations near 1, with no norm or bias left at 1 or 0."""
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            values, noise = weight.data, torch.randn(weight.shape)
            is_constant = bool((values == values.flatten()[0]).all())
            if isinstance(module, torch.nn.Embedding):
                values.copy_(noise / 2)
            elif isinstance(module, torch.nn.modules.conv._ConvNd) and name == "weight":
                values.copy_(noise / math.sqrt(values[0].numel()))
            elif values.squeeze().dim() > 1 and (is_constant or values.mean().abs() < values.std() / 2):
                values.copy_(noise / math.sqrt(values.shape[-1]))
            elif is_constant and 0 < values.flatten()[0] <= 1:  # a norm's weight, or a layer's scale
                values.copy_(1 + noise / 5)
            else:
                values.add_(noise / 5)
        if getattr(module, "running_var", None) is not None:
            module.running_mean.normal_(0, 0.2)
            module.running_var.uniform_(0.6, 1.5)


def draw_inputs(model: Any, batch: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Return the arguments of one call of a model."""
    config, main = model.config, model.main_input_name
    if main == "input_ids":
        inputs = {main: rng.integers(5, min(config.vocab_size, VOCABULARY), (batch, TOKENS))}
    else:
        size = getattr(config, "image_size", 64)
        sides = (size, size) if isinstance(size, int) else size
        shape = {
            "pixel_values": (getattr(config, "num_channels", 3), *sides),
            "input_values": (4000,),
            "input_features": (_MOST["num_mel_bins"], 2 * _MOST["max_source_positions"]),
        }[main]
        inputs = {main: rng.normal(size=(batch, *shape)).astype(np.float32)}
    if "decoder_input_ids" in inspect.signature(model.forward).parameters:
        inputs["decoder_input_ids"] = rng.integers(5, VOCABULARY, (batch, TOKENS - 3))
    return inputs
