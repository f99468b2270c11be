"""Fine-tune a small text encoder from keyword rules, with no label at all. It needs the extra `hub`, and 90 MB once.

The tickets are simulated. Name another model, or its folder, as the first argument.
"""

import sys
from pathlib import Path

import pandas as pd
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import dimly
from dimly.torch import GroupSampler, WeakLoss

name, folder = (
    sys.argv[1] if sys.argv[1:] else "sentence-transformers/all-MiniLM-L6-v2",
    Path(__file__).parent / "tickets",
)
texts, new = pd.read_csv(folder / "tickets.csv")["text"], pd.read_csv(folder / "new.csv")
y = dimly.keywords(texts, pd.read_csv(folder / "keywords.csv"))

torch.manual_seed(0)
loss, tokenizer = WeakLoss(y), AutoTokenizer.from_pretrained(name)
network = AutoModelForSequenceClassification.from_pretrained(name, num_labels=len(loss.classes_))
optimiser, sampler = torch.optim.AdamW(network.parameters(), 1e-4), GroupSampler(y, batch_size=16)


def logits_of(batch):
    return network(**tokenizer(list(batch), padding=True, truncation=True, return_tensors="pt")).logits


network.train()
for _ in range(4):
    for rows in sampler:
        optimiser.zero_grad()
        loss(logits_of(texts.iloc[rows]), rows).backward()
        optimiser.step()
    loss.end_epoch()

network.eval()
with torch.inference_mode():
    predicted = loss.classes_[logits_of(new["text"]).argmax(dim=1)]
print(f"Accuracy on new tickets: {(predicted == new['topic']).mean():.3f}")
