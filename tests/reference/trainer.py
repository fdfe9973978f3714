"""Writes trainer.json: twenty steps of transformers.Trainer under each schedule, with accumulation,
short last batches, evaluation, early stopping and the checkpoints that are kept."""

import tempfile
from pathlib import Path

import peft
import transformers as tf

from common import FIXTURES, collate, load_model, read_json, write_json_list

SHARED = dict(
    max_steps=20, learning_rate=5e-3, per_device_train_batch_size=3, per_device_eval_batch_size=2
)
EVALUATING = dict(eval_strategy="steps", eval_steps=2)


def schedule(name, kwargs=None, **options):
    return dict(lr_scheduler_type=name, lr_scheduler_kwargs=kwargs or {}, warmup_steps=3) | options


# The model, the adapter, and TrainingArguments. There are seven rows to train on.
CASES = [
    (
        "llama",
        "llama",
        dict(max_steps=-1, num_train_epochs=6.5, save_strategy="epoch", save_total_limit=2),
    ),
    (
        "gpt2",
        "gpt2-bias-lora",
        schedule(
            "linear", weight_decay=3.0, per_device_train_batch_size=2, gradient_accumulation_steps=3
        ),
    ),
    (
        "llama",
        "llama",
        schedule(
            "cosine",
            dict(num_cycles=0.4),
            warmup_steps=0.12,
            adam_beta1=0.7,
            adam_beta2=0.9,
            adam_epsilon=1e-4,
        ),
    ),
    ("llama", "llama", schedule("cosine_with_restarts", dict(num_cycles=3), max_grad_norm=0.0)),
    (
        "llama",
        "llama",
        schedule(
            "polynomial",
            dict(lr_end=1e-3, power=2.0),
            dataloader_drop_last=True,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
        ),
    ),
    (
        "llama",
        "llama",
        schedule("linear", label_smoothing_factor=0.2, gradient_accumulation_steps=2, **EVALUATING),
    ),
    ("gpt2", "gpt2", schedule("constant", max_grad_norm=0.1, save_steps=6, save_total_limit=3)),
    ("llama", "llama", schedule("constant_with_warmup", eval_strategy="epoch", eval_delay=2)),
    (
        "llama",
        "llama",
        schedule("inverse_sqrt", eval_strategy="steps", eval_steps=0.3, eval_on_start=True),
    ),
    ("llama", "llama", schedule("inverse_sqrt", dict(timescale=7))),
    ("llama", "llama", schedule("cosine_with_min_lr", dict(min_lr=1e-3))),
    ("llama", "llama", schedule("cosine_warmup_with_min_lr", dict(min_lr_rate=0.1))),
    (
        "llama",
        "llama",
        schedule("cosine_warmup_with_min_lr", dict(min_lr=1e-3, warmup_lr_rate=0.2)),
    ),
    ("llama", "llama", schedule("warmup_stable_decay", dict(num_decay_steps=6))),
    (
        "llama",
        "llama",
        schedule(
            "warmup_stable_decay",
            dict(
                num_decay_steps=6,
                num_stable_steps=4,
                min_lr_ratio=0.1,
                warmup_type="cosine",
                decay_type="1-sqrt",
            ),
        ),
    ),
    (
        "llama",
        "llama",
        schedule(
            "warmup_stable_decay",
            dict(num_decay_steps=9, warmup_type="1-sqrt", decay_type="linear"),
        ),
    ),
    (
        "llama",
        "llama",
        schedule(
            "reduce_lr_on_plateau",
            dict(patience=1, factor=0.5, cooldown=1, threshold=0.08),
            **EVALUATING,
        ),
    ),
    (
        "llama",
        "llama",
        dict(
            load_best_model_at_end=True,
            save_steps=2,
            save_total_limit=2,
            early_stopping_patience=2,
            early_stopping_threshold=0.1,
            **EVALUATING,
        ),
    ),
    (
        "llama",
        "llama",
        dict(
            load_best_model_at_end=True,
            metric_for_best_model="loss",
            greater_is_better=True,
            save_steps=2,
            save_total_limit=3,
            early_stopping_patience=5,
            **EVALUATING,
        ),
    ),
]


def accuracy(prediction):
    guesses, labels = prediction.predictions[:, :-1].argmax(-1), prediction.label_ids[:, 1:]
    return dict(accuracy=float((guesses == labels)[labels != -100].mean()))


def run(name, adapter, options, rows):
    base, _ = load_model(FIXTURES / "models" / name)
    model = peft.PeftModel.from_pretrained(base, FIXTURES / "adapters" / adapter, is_trainable=True)
    model.peft_config["default"].base_model_name_or_path = base.name_or_path  # not on the Hub
    options = SHARED | options
    stopping = {key: value for key, value in options.items() if key.startswith("early_stopping")}
    with tempfile.TemporaryDirectory() as folder:
        arguments = tf.TrainingArguments(
            folder,
            **{key: value for key, value in options.items() if key not in stopping},
            use_cpu=True,
            label_names=["labels"],
            train_sampling_strategy="sequential",
            logging_steps=1,
            disable_tqdm=True,
        )
        trainer = tf.Trainer(
            model,
            arguments,
            data_collator=collate,
            train_dataset=rows[:7],
            eval_dataset=rows[6:],
            compute_metrics=accuracy,
            callbacks=[tf.EarlyStoppingCallback(**stopping)] if stopping else [],
        )
        trainer.remove_callback(tf.PrinterCallback)
        trainer.train()
        kept = sorted(int(path.name.split("-")[1]) for path in Path(folder).glob("checkpoint-*"))
        history = list(trainer.state.log_history)
        final_loss = trainer.evaluate()["eval_loss"]

    def columns(marker, keys):
        entries = [entry for entry in history if marker in entry]
        return {
            key.removeprefix("eval_"): [float(f"{entry[key]:.7g}") for entry in entries]
            for key in keys
        }

    return dict(
        model=name,
        adapter=adapter,
        options=options,
        steps=columns("loss", ("loss", "grad_norm", "learning_rate")),
        evaluations=columns("eval_loss", ("step", "eval_loss", "eval_accuracy")),
        checkpoints=kept,
        final_loss=final_loss,
    )


if __name__ == "__main__":
    data = read_json(FIXTURES / "parity" / "rows.json")
    write_json_list(FIXTURES / "trainer.json", [run(*case, data) for case in CASES])
