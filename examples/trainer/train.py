"""Tunes distilgpt2 with LoRA on the sentences of Python's reference manual. Two lines are Shoal's."""

import argparse
from pydoc_data.topics import topics

from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
    set_seed,
)

from shoal.trainers.huggingface import elastic

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=60)
parser.add_argument("--batch", type=int, default=4)
parser.add_argument("--tokens", type=int, default=32)
parser.add_argument("--lr", type=float, default=2e-3)
parser.add_argument("--dropout", type=float, default=0.1)
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.model)
tokenizer.pad_token = tokenizer.eos_token
sentences = " ".join(" ".join(topics.values()).split()).split(". ")
samples = [tokenizer(f"{one}.", truncation=True, max_length=options.tokens) for one in sentences]

args = TrainingArguments(
    output_dir="out",
    per_device_train_batch_size=options.batch,
    gradient_accumulation_steps=2,
    max_steps=options.steps,
    learning_rate=options.lr,
    warmup_steps=2,
    logging_steps=5,
    eval_strategy="steps",
    eval_steps=20,
    save_steps=20,
    save_total_limit=2,
    load_best_model_at_end=True,
    disable_tqdm=True,
)
dropouts = dict.fromkeys(["embd_pdrop", "attn_pdrop", "resid_pdrop"], options.dropout)
set_seed(args.seed)
model = AutoModelForCausalLM.from_pretrained(options.model, **dropouts)
model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, fan_in_fan_out=True))

trainer = elastic(Trainer)(
    model=model,
    args=args,
    train_dataset=[sample for number, sample in enumerate(samples) if number % 100],
    eval_dataset=samples[::100],
    data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
    processing_class=tokenizer,
)
trainer.train()
trainer.save_model()
