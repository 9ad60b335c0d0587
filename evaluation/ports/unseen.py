"""Architectures and kinds of fault that the verdict was not designed on.

Each place was written down before `dbgext diff` first ran on its case. docs/scores.md has that first score.
"""

from ports.case import Case, Port, preparing, runs

T5_ATTENTION = (
    "encoder.block.1.layer.0.SelfAttention/scaled_dot*|*/encoder/block.1/layer.0/SelfAttention/Softmax"
)
T5_CROSS = (
    "decoder.block.1.layer.1.EncDecAttention/scaled_dot*|*/decoder/block.1/layer.1/EncDecAttention/Softmax"
)
PORTS = {
    "t5": Port(
        {
            **runs("t5.py", "torch", "torch+bfloat16", "torch+bfloat16+residual"),
            **runs("t5_onnx.py", "onnx", "onnx+bias", "onnx+residual", "onnx+axis"),
        },
        [
            Case("onnx", "torch", "In ONNX Runtime, `dynamo=False`"),
            Case("onnx+bias", "torch", "Fault: one layer drops the position bias", T5_ATTENTION),
            Case(
                "onnx+residual",
                "torch",
                "Fault: a residual is taken after the norm",
                "encoder.block.1.layer.1/add.Tensor|*/encoder/block.1/layer.1/Add",
            ),
            Case("onnx+axis", "torch", "Fault: a cross-attention's softmax is over the queries", T5_CROSS),
            Case("torch+bfloat16", "torch", "bfloat16 against float32"),
            Case(
                "torch+bfloat16+residual",
                "torch",
                "Fault: a residual is taken after the norm, in bfloat16",
                "decoder.block.0.layer.2/add.Tensor",
            ),
        ],
        preparing("t5.py", "export"),
    ),
    "unet": Port(
        runs(
            "unet.py",
            "torch",
            "torch+bfloat16",
            "onnx",
            "onnx+resize",
            "onnx+order",
            "onnx+bias",
            "ncnn",
            "ncnn+resize",
            "ncnn+residual",
            "ncnn+axis",
            "paddle",
            "paddle+resize",
        ),
        [
            Case("onnx", "torch", "In ONNX Runtime, `dynamo=True`"),
            Case(
                "onnx+resize",
                "torch",
                "Fault: one resize aligns corners",
                "join1/upsample*|*upsample_bilinear2d_1*",
            ),
            Case("onnx+order", "torch", "Fault: a skip is concatenated first", "join1/cat|node_cat_1"),
            Case(
                "onnx+bias",
                "torch",
                "Fault: one convolution drops its bias",
                "middle.conv/conv2d|conv2d_5_nchwc",  # ONNX Runtime fuses the residual's sum into it
            ),
            Case("ncnn", "torch", "In ncnn"),
            Case("ncnn+resize", "torch", "Fault: one resize is nearest", "join2/upsample*|join2.resize"),
            Case(
                "ncnn+residual",
                "torch",
                "Fault: a residual is taken after the norm",
                "down2/add.Tensor|down2.add",
            ),
            Case("ncnn+axis", "torch", "Fault: the softmax is over the rows", "Net/softmax.int|softmax"),
            Case("paddle", "torch", "In eager Paddle"),
            Case(
                "paddle+resize",
                "torch",
                "Fault: both resizes have `align_mode=1`",
                "join2/upsample*|join2/*interp*",
            ),
            Case("torch+bfloat16", "torch", "bfloat16 against float32"),
        ],
        preparing("unet.py", "torch", "export"),
    ),
    "lstm": Port(
        runs(
            "recurrent.py",
            "torch",
            "torch+cells",
            "torch+cells+bias",
            "onnx",
            "onnx+gates",
            "onnx+bias",
            "onnx+axis",
            "paddle",
            "paddle+order",
        ),
        [
            Case("onnx", "torch", "In ONNX Runtime, `dynamo=False`"),
            Case(
                "onnx+gates",
                "torch",
                "Fault: one layer's gates are in torch's order",
                "second/lstm*|/second/LSTM*",
            ),
            Case("onnx+bias", "torch", "Fault: one layer drops its hidden bias", "first/lstm*|/first/LSTM*"),
            Case("onnx+axis", "torch", "Fault: the softmax is over the batch", "pool/softmax*|/pool/Softmax"),
            Case("paddle", "torch", "In eager Paddle"),
            Case("paddle+order", "torch", "Fault: two poolings are concatenated in reverse", "pool/*cat"),
            Case("torch+cells", "torch", "Written out step by step, against `nn.LSTM`"),
            Case(
                "torch+cells+bias",
                "torch",
                "Fault: one written-out layer drops its hidden bias",
                "second/lstm*|second/linear",
            ),
        ],
        preparing("recurrent.py", "torch", "export"),
    ),
}
