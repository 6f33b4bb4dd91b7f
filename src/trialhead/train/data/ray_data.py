"""Ray Data sets. The pipeline runs once, on Ray, and its rows are gathered in the driver's memory."""

from __future__ import annotations

import contextlib
from typing import Any

import pyarrow as pa

from trialhead._driver.driver import Driver
from trialhead._worker import session
from trialhead.train.data.columns import arrow_to_numpy
from trialhead.train.data.tables import Arrays, Arrow, Table


def gather(dataset: Any) -> Table:
    # Trials may hold every CPU that the pipeline's tasks could use. One with a driver open lends its own.
    with Driver() if session.current() else contextlib.nullcontext():
        blocks = list(dataset.iter_batches(batch_size=None, batch_format="pyarrow"))
    if not blocks:
        return Arrays({})
    table = pa.concat_tables(blocks, promote_options="default")
    if any(isinstance(kind, pa.ExtensionType) for kind in table.schema.types):
        # Ray's own column types, such as its tensors, would make every worker import Ray.
        return Arrays({name: arrow_to_numpy(table[name]) for name in table.column_names})
    return Arrow(table.replace_schema_metadata().combine_chunks())
