"""Each kind of data, read in each form."""

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import trialhead
from tests.support.sweeps import note_down, noted
from trialhead import train
from trialhead.train.torch import TorchTrainer

IDS = np.arange(10)
VECTORS = np.stack([IDS, -IDS], axis=1).astype("float32")
NAMES = [f"é{number}" for number in IDS]
COLUMNS = {"id": IDS.tolist(), "vector": list(VECTORS), "name": NAMES}
KINDS = {
    "numpy": lambda: {"id": IDS, "vector": VECTORS, "name": np.array(NAMES)},
    "pandas": lambda: pd.DataFrame(COLUMNS, index=[7] * 10),
    "arrow": lambda: pa.concat_tables([pa.table(COLUMNS)[:3], pa.table(COLUMNS)[3:]]),
    "hugging face": lambda: datasets.Dataset.from_dict(COLUMNS).shuffle(0).sort("id"),
}


def shard_of(data):
    scaling = train.ScalingConfig(num_workers=0)
    trainer = train.DataParallelTrainer(
        lambda: train.get_dataset_shard(), scaling_config=scaling, datasets={"train": data}
    )
    return trainer.fit().return_value


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_gives_the_same_batches_in_every_format(kind):
    shard = shard_of(KINDS[kind]())

    arrays = list(shard.iter_batches(batch_size=4))
    frames = list(shard.iter_batches(batch_size=4, batch_format="pandas", prefetch_batches=0))
    tables = list(shard.iter_batches(batch_size=4, batch_format="pyarrow", drop_last=True))

    assert [batch["vector"].shape for batch in arrays] == [(4, 2), (4, 2), (2, 2)]
    np.testing.assert_array_equal(np.concatenate([batch["vector"] for batch in arrays]), VECTORS)
    assert arrays[0]["vector"].dtype == "float32" and list(pd.concat(frames)["name"]) == NAMES
    assert pa.concat_tables(tables)["vector"].to_pylist() == VECTORS[:8].tolist()
    assert (shard.count(), shard.columns(), shard.schema().names) == (10, [*COLUMNS], [*COLUMNS])
    assert list(shard.materialize().to_pandas()["id"]) == [row["id"] for row in shard.take_all()] == [*IDS]


@pytest.mark.parametrize("kind", KINDS)
def test_writing_to_a_batch_spoils_no_later_epoch(kind):
    batches = shard_of(KINDS[kind]()).iter_batches(batch_size=None)
    for batch in batches:
        batch["id"] += 100
        batch["vector"] *= 0
    (batch,) = batches
    assert list(batch["id"]) == [*IDS] and (batch["vector"] == VECTORS).all()


@given(st.integers(1, 40), st.integers(1, 50), st.booleans(), st.integers(0, 3), st.integers(0, 9))
def test_a_shuffled_pass_has_each_row_once_in_as_many_batches_as_it_says(rows, size, drop, ahead, seed):
    batches = shard_of(np.arange(rows)).iter_batches(
        batch_size=size,
        drop_last=drop,
        prefetch_batches=ahead,
        local_shuffle_buffer_size=size,
        local_shuffle_seed=seed,
    )
    first, again = ([batch["data"].tolist() for batch in batches] for _ in range(2))

    seen = [row for batch in first for row in batch]
    assert first == again and len(first) == len(batches) and all(len(b) == size for b in first[:-1])
    assert len(seen) == len(set(seen)) == (rows - rows % size if drop else rows)


def test_without_a_seed_each_pass_has_a_new_order():
    batches = shard_of(np.arange(100)).iter_batches(local_shuffle_buffer_size=100)
    assert [*next(iter(batches))["data"]] != [*next(iter(batches))["data"]]


def test_tensors_take_the_types_asked_for_and_a_column_of_text_is_named():
    (batch,) = shard_of({"id": IDS, "vector": VECTORS}).iter_torch_batches(dtypes={"id": torch.float64})
    assert (batch["id"].dtype, batch["vector"].dtype) == (torch.float64, torch.float32)
    with pytest.raises(TypeError, match=r"Column 'name'.*collate_fn"):
        list(shard_of(KINDS["pandas"]()).iter_torch_batches())


def test_a_collate_function_pads_ragged_rows_and_its_tensors_are_moved():
    def pad(batch):
        rows = [torch.tensor(row) for row in batch["tokens"]]
        return {"tokens": [torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)], "kind": "text"}

    shard = shard_of(datasets.Dataset.from_dict({"tokens": [[1], [2, 3]]}))

    (batch,), (moved,) = (shard.iter_torch_batches(collate_fn=pad, device=d) for d in ("auto", "meta"))
    assert batch["tokens"][0].tolist() == [[1, 0], [2, 3]]
    assert moved["tokens"][0].is_meta and moved["kind"] == "text"


def test_a_collator_of_rays_gets_the_format_that_its_class_names():
    base = type("PandasBatchCollateFn", (), {})
    collator = type("Mine", (base,), {"__call__": lambda self, frame: frame.shape})()
    assert list(shard_of(KINDS["arrow"]()).iter_torch_batches(collate_fn=collator)) == [(10, 3)]


def test_a_hugging_face_sets_columns_and_transform_hold():
    data = KINDS["hugging face"]()
    chosen = shard_of(data.with_format("torch", columns=["id"]))
    doubled = shard_of(data.with_transform(lambda batch: {"twice": [2 * n for n in batch["id"]]}))
    assert chosen.take(2) == [{"id": 0}, {"id": 1}] and doubled.take(2) == [{"twice": 0}, {"twice": 2}]


def test_two_workers_get_equally_many_tensor_batches_of_every_kind(tmp_path):
    def loop():
        for kind in KINDS:
            batches = train.get_dataset_shard(kind).iter_torch_batches(batch_size=2)
            note_down(tmp_path / kind, [batch["vector"][:, 0].tolist() for batch in batches])

    data = {kind: make() for kind, make in KINDS.items()}
    data["numpy"] = {"vector": VECTORS[:9]}
    data["pandas"] = data["pandas"][["vector"]][:9]
    data["arrow"] = data["arrow"].select(["vector"])[:9]
    data["hugging face"] = data["hugging face"].select_columns("vector").select(range(9))
    trialhead.init(num_cpus=2)
    run_config = train.RunConfig(storage_path=tmp_path)
    TorchTrainer(
        loop, scaling_config=train.ScalingConfig(num_workers=2), run_config=run_config, datasets=data
    ).fit()

    for kind in KINDS:
        assert sorted(noted(tmp_path / kind)) == [[[0, 2], [4, 6], [8]], [[1, 3], [5], [7]]]
