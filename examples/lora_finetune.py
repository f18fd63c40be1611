"""A LoRA fine-tune of distilgpt2 on Python's manual, in which one adapter is dead.

It reports to W&B (offline), MLflow and TensorBoard, all under --output. Pass --healthy to leave the
fault out. It needs the hf, wandb, mlflow and tensorboard extras.
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import pulsegrad as pug

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--healthy", action="store_true")
parser.add_argument("--steps", type=int, default=60)
parser.add_argument("--output", type=Path, default=Path("lora-output"))
options = parser.parse_args()
output = options.output.absolute()
output.mkdir(parents=True, exist_ok=True)
for variable, value in {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_DIR": str(output),
    "MLFLOW_TRACKING_URI": f"sqlite:///{output}/mlflow.db",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "TENSORBOARD_LOGGING_DIR": str(output / "tensorboard"),
}.items():
    os.environ.setdefault(variable, value)

pug.init(sinks=["wandb", "mlflow", "tensorboard"])  # The one added line.

torch.manual_seed(0)
name = "distilbert/distilgpt2"
text = " ".join(" ".join(topics[key] for key in sorted(topics)).split())[:100_000]
tokens = torch.tensor(AutoTokenizer.from_pretrained(name)(text, verbose=False)["input_ids"])
model = get_peft_model(
    AutoModelForCausalLM.from_pretrained(name),
    LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM"),
)
if not options.healthy:  # B starts at zero. With A at zero too, neither ever gets a gradient.
    torch.nn.init.zeros_(model.base_model.model.transformer.h[3].attn.c_attn.lora_A.default.weight)

arguments = TrainingArguments(
    output_dir=str(output),
    max_steps=options.steps,
    per_device_train_batch_size=2,
    learning_rate=1e-3,
    warmup_steps=5,
    logging_steps=5,
    save_strategy="no",
    report_to=["wandb", "mlflow", "tensorboard"],
)
rows = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, 32, 32)]
Trainer(model, arguments, train_dataset=rows).train()
