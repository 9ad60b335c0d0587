"""Public reports that dbgext was not built on. Each command and right answer was fixed before it saw any.

The command follows from what the reporter had, as in known.py. Every case has three variants: `good` is the
reference, `bad` has the bug, and `healthy` is `bad` with the bug mended. The answers are model-labelled.
"""

from reports.held_out_case import HeldOut

HUGGING_FACE = "https://github.com/huggingface"
TRANSFORMERS = f"{HUGGING_FACE}/transformers"
OPENVINO = "https://github.com/openvinotoolkit/openvino"
OPTAX = "https://github.com/google-deepmind/optax"

# What the releases need beside them. This torchvision is the last that imports without its own kernels.
FOR_TRANSFORMERS_4 = ("huggingface-hub==0.36.0", "tokenizers==0.22.2")
FOR_TRANSFORMERS_5 = ("huggingface-hub==1.15.0", "tokenizers==0.22.2")
FOR_TIMM = ("torchvision==0.15.2",)
FOR_LIGHTNING = ("torchmetrics==1.9.0", "lightning-utilities==0.15.3", "setuptools==80.9.0")
FOR_OPTAX = ("chex==0.1.92", "toolz==1.2.0")
ACCELERATE = ("accelerate==1.10.1", "psutil==7.2.2")
TRANSFORMERS_4 = ("transformers==4.57.6", *FOR_TRANSFORMERS_4)

# ruff: noqa: E501
# fmt: off
HELD_OUT = {each.name: each for each in [
    HeldOut(
        "torch_models", "future_tokens", f"{TRANSFORMERS}/issues/48748", "diff",
        "Under SDPA no causal mask is built, and Doge's own mask turns `is_causal` off, so tokens attend to later ones.",
        place="*layers.0.self_attn*attention*|*layers.0.self_attn*masked_fill*|*layers.0.self_attn*softmax*|*layers.0.self_attn*sdpa*",
        releases=("transformers==5.17.0", "huggingface-hub==1.15.0"), healthy=("transformers==5.18.0", "huggingface-hub==1.33.0"),
    ),
    HeldOut(
        "torch_models", "cached_position", f"{TRANSFORMERS}/pull/48289", "diff",
        "With a cache, FSMT's decoder takes its positions from the one new token, so every token gets the first position.",
        place="*decoder.embed_positions*|*decoder/add*",
        releases=("transformers==5.17.0", "huggingface-hub==1.15.0"), healthy=("transformers==5.18.0", "huggingface-hub==1.33.0"),
    ),
    HeldOut(
        "torch_models", "unmasked_padding", f"{TRANSFORMERS}/pull/46773", "diff",
        "In a batch of one the padding is not zeroed, so it flows through the linear attention's convolution into the real tokens.",
        place="*layers.0.linear_attn*conv*",
        releases=("transformers==5.12.1", *FOR_TRANSFORMERS_5), healthy=("transformers==5.15.1",),
    ),
    HeldOut(
        "torch_models", "rotary_layout", f"{TRANSFORMERS}/issues/47328", "diff",
        "The rotary angles are laid out in two halves, while the rotation still pairs neighbouring features.",
        place="*rotary_embed*|*blocks.0.attn/mul*",
        releases=("transformers==5.12.1", *FOR_TRANSFORMERS_5), good=TRANSFORMERS_4, healthy=("transformers==5.15.1",),
    ),
    HeldOut(
        "torch_models", "double_softmax", f"{TRANSFORMERS}/issues/45120", "check",
        "The router returns probabilities as its logits, so the balancing loss takes a softmax of a softmax.",
        place="*softmax*modeling_mixtral*",
        releases=("transformers==5.12.1", *FOR_TRANSFORMERS_5), bad=("transformers==5.4.0",),
    ),
    HeldOut(
        "torch_models", "dora_unmerge", f"{HUGGING_FACE}/peft/issues/3531", "diff",
        "Unmerging DoRA divides a transposed weight by its magnitudes along the wrong axis, which corrupts the base weight.",
        place="*h.0.attn.c_proj*|*div*variants.py*",
        releases=("peft==0.20.0", *TRANSFORMERS_4, *ACCELERATE), healthy=("peft==0.21.0",),
    ),
    HeldOut(
        "torch_models", "unfused_scale", f"{HUGGING_FACE}/pytorch-image-models/issues/2385", "diff",
        "The unfused attention is scaled by the number of heads, and not by a head's width.",
        place="*attention/*mul*|*attention/*bmm*|*attention/*softmax*|*scaled_dot_product*",
        releases=("timm==1.0.12", *FOR_TIMM), healthy=("timm==1.0.13",),
    ),
    HeldOut(
        "torch_models", "ancestral_sigma", f"{HUGGING_FACE}/diffusers/issues/14213", "nan",
        "Rounding makes `sigma_up` larger than `sigma_to`, so the scheduler takes the root of a negative difference.",
        place="*pow*euler_ancestral*:448*|*sqrt*euler_ancestral*:448*|*sub*euler_ancestral*:448*",
        releases=("diffusers==0.39.0", "transformers==5.12.1", *FOR_TRANSFORMERS_5, "importlib-metadata==8.7.0", "zipp==3.23.0"),
    ),
    HeldOut(
        "torch_training", "short_accumulation", f"{TRANSFORMERS}/pull/39659", "diff",
        "An epoch's last update has one micro-batch, whose loss is still divided by two.",
        stage="forward", update=2, place="*div*trainer.py*",
        releases=("transformers==4.53.3", "huggingface-hub==0.36.0", "tokenizers==0.21.4", "kernels==0.6.2", *ACCELERATE), healthy=("transformers==4.55.0",),
    ),
    HeldOut(
        "torch_training", "resumed_order", f"{HUGGING_FACE}/accelerate/pull/4071", "diff",
        "Skipping the batches that were already seen resets the sampler's epoch, so the resumed run gets other samples.",
        stage="forward", update=0, place="*input_ids*|*word_embeddings*",
        releases=(*TRANSFORMERS_4, *ACCELERATE), healthy=("accelerate==1.16.0",),
    ),
    HeldOut(
        "torch_training", "resumed_head", "https://github.com/NVIDIA-NeMo/Automodel/pull/2511", "diff",
        "The head is called tied but was trained apart, so resuming overwrites it with the embedding.",
        stage="forward", update=0, place="*lm_head*",
    ),
    HeldOut(
        "torch_training", "early_zero_grad", f"{HUGGING_FACE}/accelerate/issues/616", "diff",
        "`zero_grad` at the top of the loop takes effect before the last micro-batch, and drops the earlier one's gradient.",
        stage="between", update=0, place="*zero*",
        releases=ACCELERATE,
    ),
    HeldOut(
        "torch_training", "thawed_norm", "https://github.com/Lightning-AI/pytorch-lightning/issues/2551", "diff",
        "Validation ends with `train()` on the whole model, so the frozen batch norm then uses each batch's statistics.",
        stage="forward", update=2, place="*batch_norm*|*backbone.1*",
        releases=("pytorch-lightning==2.1.4", *FOR_LIGHTNING), healthy=("pytorch-lightning==2.2.0",),
    ),
    HeldOut(
        "jax_models", "fused_reduction", "https://github.com/jax-ml/jax/issues/39103", "diff",
        "XLA miscompiles the batched product with its sum of squares, whose last of 32,769 rows comes out wrong.",
        place="*reduce_sum*|*integer_pow*|*square*|*jax_models.py:34*",
        healthy=("jax==0.10.1", "jaxlib==0.10.1"),
    ),
    HeldOut(
        "jax_models", "gru_bias", "https://github.com/google/flax/issues/5594", "diff",
        "NNX's GRU has no bias on the hidden state's part of the candidate, which Linen's has.",
        place="*hn/*|*dense_h*|*add*linear.py*|*mul*recurrent.py*",
    ),
    HeldOut(
        "jax_models", "focal_gradient", f"{OPTAX}/pull/1346", "nan",
        "A large logit makes 1 - p zero, where the derivative of its power of 0.5 is infinite and is multiplied by zero.",
        place="*pow*|*mul*_classification.py*",
        releases=("optax==0.2.6", *FOR_OPTAX), bad=("optax==0.2.4",),
    ),
    HeldOut(
        "jax_models", "amsgrad_maximum", f"{OPTAX}/issues/1389", "diff",
        "Optax's AMSGrad corrects the second moment's bias before taking the maximum, and PyTorch's after it.",
        stage="optimizer", update=1, place="*max*transform.py*|*maximum*",
    ),
    HeldOut(
        "openvino_models", "slope_axis", f"{OPENVINO}/issues/35958", "diff",
        "PRelu's slopes are applied along the channels, where ONNX broadcasts them along the last axis.",
        place="*leak*|*prelu*",
        bad=("openvino==2026.1.0",),
    ),
    HeldOut(
        "openvino_models", "log_sum_overflow", f"{OPENVINO}/issues/35648", "diff",
        "ReduceLogSumExp is converted without subtracting the maximum, so its exp overflows.",
        place="*pool*|*exp*",
        bad=("openvino==2026.1.0",),
    ),
    HeldOut(
        "openvino_models", "softplus_tail", f"{OPENVINO}/issues/23673", "diff",
        "Softplus has an absolute error of about 1e-6, which swamps its result far below zero, and a large factor follows.",
        place="*softplus*|*soft_relu*|*softrelu*",
    ),
]}
# fmt: on
