"""whisper-tiny in transformers, on a file of 16-bit mono speech."""

import sys
import wave

import numpy as np
import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

NAME = "openai/whisper-tiny"
with wave.open(sys.argv[1]) as file:
    rate, samples = file.getframerate(), np.frombuffer(file.readframes(file.getnframes()), "<i2")
torch.set_num_threads(1)
processor = WhisperProcessor.from_pretrained(NAME)
model = WhisperForConditionalGeneration.from_pretrained(NAME, dtype=torch.float32).eval()
features = processor(samples.astype(np.float32) / 32768, sampling_rate=rate, return_tensors="pt")
tokens = model.generate(features.input_features, language="en", task="transcribe", do_sample=False)
print(processor.batch_decode(tokens, skip_special_tokens=True)[0])
