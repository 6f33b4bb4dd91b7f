from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NoReturn, cast

from trialhead.train._boosting import refuse_legacy_arguments
from trialhead.train._frameworks import UnsupportedCheckpoint
from trialhead.train.config import RunConfig, ScalingConfig, check_ours
from trialhead.train.data_parallel_trainer import DataParallelTrainer
from trialhead.train.lightgbm.config import LightGBMConfig
from trialhead.train.validation import ValidationConfig


class LightGBMCheckpoint(UnsupportedCheckpoint):
    pass


class LightGBMTrainer(DataParallelTrainer):
    """A `DataParallelTrainer` whose workers fit one LightGBM model, given `get_network_params()`."""

    def __init__(
        self,
        train_loop_per_worker: Callable[..., Any] | None = None,
        *,
        train_loop_config: Any = None,
        lightgbm_config: LightGBMConfig | None = None,
        scaling_config: ScalingConfig | None = None,
        run_config: RunConfig | None = None,
        datasets: Mapping[str, Any] | None = None,
        dataset_config: Any = None,
        validation_config: ValidationConfig | None = None,
        metadata: None = None,
        resume_from_checkpoint: None = None,
        label_column: None = None,
        params: None = None,
        num_boost_round: None = None,
    ) -> None:
        refuse_legacy_arguments(
            "lightgbm", label_column=label_column, params=params, num_boost_round=num_boost_round
        )
        check_ours("lightgbm_config", lightgbm_config or LightGBMConfig(), LightGBMConfig)
        super().__init__(
            cast("Callable[..., Any]", train_loop_per_worker),
            train_loop_config=train_loop_config,
            backend_config=lightgbm_config or LightGBMConfig(),
            scaling_config=scaling_config,
            run_config=run_config,
            datasets=datasets,
            dataset_config=dataset_config,
            validation_config=validation_config,
            metadata=metadata,
            resume_from_checkpoint=resume_from_checkpoint,
        )

    @classmethod
    def get_model(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise DeprecationWarning("Train V2 has no such method. Call RayTrainReportCallback.get_model.")


def normalize_pandas_for_lightgbm(df: Any) -> Any:
    """Gives Arrow-backed numbers and booleans, which LightGBM refuses, the nullable types of pandas."""
    import pandas as pd

    prefixes = {"i": "Int", "u": "UInt", "f": "Float"}
    nullable = {}
    for name, dtype in df.dtypes.items():
        if isinstance(dtype, pd.ArrowDtype) and dtype.kind in "biuf":
            bits = max(8 * dtype.itemsize, 32 if dtype.kind == "f" else 8)
            nullable[name] = "boolean" if dtype.kind == "b" else f"{prefixes[dtype.kind]}{bits}"
    return df.astype(nullable) if nullable else df
