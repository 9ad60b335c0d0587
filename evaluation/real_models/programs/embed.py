"""MiniLM's embeddings of two sentences. It takes the model, the tokenizer and an optimisation level."""

from __future__ import annotations

import sys

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

TEXTS = ["The debugger stopped at the first operator whose output was wrong.", "Rounding errors grow slowly."]

model, tokenizer_file, level = sys.argv[1:]
tokenizer = Tokenizer.from_file(tokenizer_file)
tokenizer.enable_padding()
encoded = tokenizer.encode_batch(TEXTS)
fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
feed = {name: np.array([getattr(each, field) for each in encoded]) for name, field in fields.items()}

options = onnxruntime.SessionOptions()
options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, f"ORT_{level}")
session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
(tokens,) = session.run(None, feed)
first, second = (tokens * feed["attention_mask"][..., None]).sum(1)
print(first @ second / np.linalg.norm(first) / np.linalg.norm(second))
