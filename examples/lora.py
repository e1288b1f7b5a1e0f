"""LoRA on a pretrained language model, with peft and AdamW, across five clinics of which one is faulty."""

import random

import peft
import torch
import transformers
from torch.utils.data import DataLoader

import simeon

BASE = "distilbert/distilgpt2"
TREATMENTS = {"fever": "fluids", "cough": "honey", "rash": "cream", "pain": "ice", "stress": "rest"}


def make_model():
    """Return the frozen language model with small adapters, which are all that travels."""
    base = transformers.AutoModelForCausalLM.from_pretrained(BASE)
    return peft.get_peft_model(base, peft.LoraConfig(r=2, task_type="CAUSAL_LM", fan_in_fan_out=True))


def load(source, batch_size):
    """Make up a clinic's notes. A real task would read the file that `source` names."""
    chance = random.Random(int(source))
    symptoms = chance.choices(list(TREATMENTS), weights=[chance.uniform(1, 4) for _ in TREATMENTS], k=520)
    notes = [f"{chance.choice(['Mild', 'Bad'])} {name}, gave {TREATMENTS[name]}." for name in symptoms]
    tokenizer = transformers.AutoTokenizer.from_pretrained(BASE)
    tokenizer.pad_token = tokenizer.eos_token
    records = [tokenizer(note) for note in notes]
    pad = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    training = DataLoader(records[8:], batch_size, shuffle=True, collate_fn=pad)
    return training, DataLoader(records[:8], batch_size=8, collate_fn=pad)


def make_task(batch_size=4):
    """Return the task. lora.toml runs it on real processes, with DP-SGD and larger batches."""
    return simeon.TorchTask(
        make_model,
        optimizer=lambda parameters: torch.optim.AdamW(parameters, lr=0.01),
        steps=2,
        keep_optimizer=True,
        load=lambda source: load(source, batch_size),
    )


if __name__ == "__main__":
    task = make_task()
    sites = {name: task.load(seed) for seed, name in enumerate(["north", "south", "east", "centre", "west"])}
    fault = simeon.attacks.SignFlip(scale=5)  # it sends its update reversed, and five times as long
    run = simeon.simulate(task, sites, rounds=6, mode="committee", attack=fault, attackers=["west"])
    print(run.curve("loss"), run.rounds[-1].reasons)
    tuned = task.to_module(run.model)  # a peft model, with generate and save_pretrained
