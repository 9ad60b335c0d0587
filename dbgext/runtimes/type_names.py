"""Each runtime's tensor types, as debug info spells them. The key names its module and its `--as`.

This is apart from the adapters because `print` must know the names before any adapter is imported.
"""

TYPE_NAMES = {
    "paddle": (
        "phi::DenseTensor",
        "phi::TensorBase",
        "paddle::Tensor",
        "paddle::framework::Tensor",
        "paddle::framework::LoDTensor",
    ),
    "torch": ("at::Tensor", "at::TensorBase", "c10::TensorImpl"),
    "onednn": ("dnnl::memory", "mkldnn::memory", "dnnl_memory"),
    "ggml": ("ggml_tensor",),
    "infinitrain": ("infini_train::Tensor",),
    "nnie": ("hiSVP_BLOB_S",),
}
