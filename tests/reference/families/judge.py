"""Has the reference load what npplua saved for cases of the table, and writes its logits.

usage: python -m families.judge FOLDER...

A folder holds adapter/, merged/ and request.json, with the case's `group` and `name`. The answer is
answer.safetensors, with the logits `adapter` and `merged`, or else problem.txt."""

import importlib
import sys
import traceback
from pathlib import Path

import peft
import safetensors.torch
import torch

from common import read_json
from families import TABLE


@torch.no_grad()
def judge(folder):
    request = read_json(folder / "request.json")
    cases = importlib.import_module(f"families.cases.{request['group']}").CASES
    case = next(case for case in cases if case.name == request["name"])
    base, _ = case.load_base(TABLE / case.name)
    batch = case.collate(base.config)

    adapted = peft.PeftModel.from_pretrained(base, folder / "adapter")
    ours = set(safetensors.torch.load_file(folder / "adapter/adapter_model.safetensors"))
    theirs = set(peft.get_peft_model_state_dict(adapted, save_embedding_layers=False))
    different = {key for key in ours ^ theirs if not key.endswith("base_layer.weight")}
    assert not different, f"keys that only one side has: {sorted(different)}"

    merged, report = case.load(folder / "merged", output_loading_info=True)
    assert not any(report.values()), report

    answer = {
        name: case.logits(case.forward(model.eval(), batch), batch).clone()
        for name, model in dict(adapter=adapted, merged=merged).items()
    }
    safetensors.torch.save_file(answer, folder / "answer.safetensors")


if __name__ == "__main__":
    for argument in map(Path, sys.argv[1:]):
        try:
            judge(argument)
        except Exception:
            (argument / "problem.txt").write_text(traceback.format_exc(limit=-3))
