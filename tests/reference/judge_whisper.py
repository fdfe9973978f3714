"""The reference's side of tests/real/whisper_spec.lua.

usage: judge_whisper.py FOLDER FILE...

Writes FOLDER/answer.json, with each file's transcript and labels, and FOLDER/answer.safetensors,
with the first file's logits from the `base` and with FOLDER/adapter (`adapted`)."""

import json
import sys
from pathlib import Path

import peft
import safetensors.torch
import soundfile
import soxr
import torch
import transformers as tf

MODEL = "openai/whisper-tiny"
TEXT = "Grüße, world: 12 ferries!"

torch.set_grad_enabled(False)
folder, *files = map(Path, sys.argv[1:])
processor = tf.WhisperProcessor.from_pretrained(MODEL, language="german", task="transcribe")
model = tf.WhisperForConditionalGeneration.from_pretrained(MODEL)
sounds = [soxr.resample(*soundfile.read(file, dtype="float32"), 16000) for file in files]
features = processor(audio=sounds, sampling_rate=16000, return_tensors="pt").input_features


def transcribe(features, **options):
    return processor.batch_decode(model.generate(features, **options), skip_special_tokens=True)


labels = processor.tokenizer(TEXT).input_ids[1:]
answer = dict(text=TEXT, labels=labels, detected=transcribe(features))
answer["searched"] = transcribe(features[-1:], language="de", task="translate", num_beams=3)
(folder / "answer.json").write_text(json.dumps(answer))
batch = dict(input_features=features[:1], labels=torch.tensor([labels]))
logits = dict(base=model(**batch).logits)
logits["adapted"] = peft.PeftModel.from_pretrained(model, folder / "adapter")(**batch).logits
safetensors.torch.save_file(logits, folder / "answer.safetensors")
