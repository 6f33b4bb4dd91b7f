"""Saved searchers, stored settings and users' checkpoints name classes by the modules that first had them."""

import pickle

import pytest


@pytest.mark.parametrize(
    "path",
    [
        "train.callback.UserCallback",
        "train.torch.sampler._Share",
        "tune.schedulers._allocation.DistributeResources",
        "tune.search.ax.ax_search.AxSearch",
        "tune.search.earlier.Constants",
        "tune.search.space.Container",
        "tune.trainable.totals.Totals",
    ],
)
def test_a_pickle_finds_a_class_of_a_public_package_under_its_first_name(path):
    module, _, name = path.rpartition(".")
    assert pickle.loads(f"ctrialhead.{module}\n{name}\n.".encode()).__name__ == name
