"""The demo's sweep. It is apart from the command, so that trials don't import the command line's libraries.

The data is scikit-learn's copy of the UCI optical digits (E. Alpaydin and C. Kaynak, 1998).
"""

from __future__ import annotations

from typing import Any

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

from trialhead import tune
from trialhead.tune.schedulers import ASHAScheduler

MAX_EPOCHS = 12


def digits(config: dict[str, Any], split: list[Any]) -> None:
    train_x, validation_x, train_y, validation_y = split
    model = MLPClassifier(
        hidden_layer_sizes=(config["hidden"],),
        learning_rate_init=config["lr"],
        alpha=config["alpha"],
        batch_size=128,
        random_state=0,
    )
    for _ in range(MAX_EPOCHS):
        model.partial_fit(train_x, train_y, classes=range(10))
        tune.report({"accuracy": (model.predict(validation_x) == validation_y).mean(), "loss": model.loss_})


def sweep(storage: str, trials: int, seed: int | None) -> tune.ResultGrid:
    images, labels = load_digits(return_X_y=True)
    pixels = images.astype("float32") / 16
    split = train_test_split(pixels, labels, test_size=0.3, random_state=0, stratify=labels)
    return tune.Tuner(
        tune.with_parameters(digits, split=split),
        param_space={
            "lr": tune.loguniform(3e-4, 1e-1),
            "alpha": tune.loguniform(1e-6, 1.0),
            "hidden": tune.choice([16, 32, 64, 128]),
        },
        tune_config=tune.TuneConfig(
            metric="accuracy",
            mode="max",
            num_samples=trials,
            scheduler=ASHAScheduler(max_t=MAX_EPOCHS, grace_period=4, reduction_factor=3),
            seed=seed,
        ),
        run_config=tune.RunConfig(storage_path=storage),
    ).fit()
