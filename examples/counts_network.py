"""A small convolutional network learns scikit-learn's digits from simulated class counts alone."""

import numpy as np
import pandas as pd
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import dimly
from dimly.torch import GroupSampler, WeakLoss

EPOCHS = 40
X, test_X, truth, test_truth = train_test_split(*load_digits(return_X_y=True), random_state=0)
bags = np.arange(len(X)) // 16
y = dimly.counts(bags, pd.crosstab(pd.Series(bags, name="bag"), truth))

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
images, test_images = (
    torch.tensor(rows / 16, dtype=torch.float32, device=device).reshape(-1, 1, 8, 8) for rows in (X, test_X)
)
network = nn.Sequential(
    *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
    *(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
    *(nn.Flatten(), nn.Dropout(0.3), nn.Linear(512, 10)),
).to(device)
loss, sampler = WeakLoss(y), GroupSampler(y, batch_size=128)
optimiser = torch.optim.AdamW(network.parameters(), 3e-3, weight_decay=0.05)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, EPOCHS)
for epoch in range(EPOCHS):
    for rows in sampler:
        optimiser.zero_grad()
        loss(network(images[rows]), rows).backward()
        optimiser.step()
    schedule.step()
    loss.end_epoch((epoch + 1) / EPOCHS)

predicted = loss.classes_[network.eval()(test_images).argmax(dim=1).cpu().numpy()]
print(f"network: {np.mean(predicted == test_truth):.3f}")
print(f"linear:  {dimly.WeakClassifier('linear').fit(X, y).score(test_X, test_truth):.3f}")
