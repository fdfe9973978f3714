"""Prints, as one line of JSON, what transformers generates: for tests/real/generation_spec.lua.

usage: judge_generation.py REQUEST.json    (`model`, `texts`, and `runs`: options of generate)"""

import json
import sys
from pathlib import Path

import torch
import transformers as tf

request = json.loads(Path(sys.argv[1]).read_text())
tokenizer = tf.AutoTokenizer.from_pretrained(request["model"])
model = tf.AutoModelForSeq2SeqLM.from_pretrained(request["model"], dtype=torch.float32)
answers = [
    [
        model.generate(**tokenizer(text, return_tensors="pt"), **dict(options))[0, 1:].tolist()
        for text in request["texts"]
    ]
    for options in request["runs"]
]
print(json.dumps(answers))
