"""Loads checkpoints that npplua wrote, with transformers, and writes the logits that they give.

usage: judge_export.py FOLDER...

Each folder holds a checkpoint and request.json: `ids`, and perhaps a `text`. The answer,
answer.safetensors, holds `logits`, `own_logits` (a quantized model's, through bitsandbytes' own
layers), and the `ids` of the text."""

import sys
from pathlib import Path

import safetensors.torch
import torch
import transformers

from common import load_saved, read_json


@torch.no_grad()
def judge(folder):
    request = read_json(folder / "request.json")
    ids = torch.tensor([request["ids"]])
    model = load_saved(folder)
    answer = dict(logits=model(ids).logits[0])
    if "quantization_config" in read_json(folder / "config.json"):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map={"": "cpu"})
        for module in model.modules():
            module.support_avx512bf16_for_cpu = False  # that kernel takes only some widths
        answer["own_logits"] = model(ids).logits[0].float()
    if "text" in request:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        answer["ids"] = torch.tensor(tokenizer(request["text"])["input_ids"])
    safetensors.torch.save_file(answer, folder / "answer.safetensors")


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        judge(Path(argument))
