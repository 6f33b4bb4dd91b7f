from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NoReturn, cast

from trialhead.train._boosting import refuse_legacy_arguments
from trialhead.train.config import RunConfig, ScalingConfig, check_ours
from trialhead.train.data_parallel_trainer import DataParallelTrainer
from trialhead.train.lightgbm.config import LightGBMConfig
from trialhead.train.validation import ValidationConfig


class LightGBMTrainer(DataParallelTrainer):
    """A `DataParallelTrainer` whose workers fit one LightGBM model, given `get_network_params()`.

    Args:
        train_loop_per_worker: The function that every worker runs. It takes the config, or nothing.
        train_loop_config: Passed to that function.
        lightgbm_config: Has no settings.
        scaling_config: How many workers, and what each gets.
        run_config: Where the run is stored, and how it is retried. The same name resumes it.
        datasets: By name. Each worker reads its part with `train.get_dataset_shard(name)`.
        dataset_config: A `DataConfig`: which data sets are split among the workers.
        validation_config: A function that scores checkpoints in a process of its own.
        metadata: Refused. Pass values in the config.
        resume_from_checkpoint: Refused. Use the run's name again, or pass a checkpoint in the config.
        label_column: Refused. Pick the label in the loop.
        params: Refused. Pass them to the library in the loop.
        num_boost_round: Refused. Pass it to the library in the loop.

    Example:
        >>> import lightgbm
        >>> def loop():
        ...     rows = train.get_dataset_shard("train").to_pandas()
        ...     params = {"tree_learner": "data_parallel", **train.lightgbm.get_network_params()}
        ...     callbacks = [train.lightgbm.RayTrainReportCallback()]
        ...     lightgbm.train(params, lightgbm.Dataset(rows[["x"]], rows["y"]), 2, callbacks=callbacks)
        >>> datasets = {"train": {"x": [0, 1], "y": [0, 2]}}
        >>> result = train.lightgbm.LightGBMTrainer(loop, datasets=datasets).fit()
    """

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
        """Refused. Call `RayTrainReportCallback.get_model`."""
        raise DeprecationWarning("Train V2 has no such method. Call RayTrainReportCallback.get_model.")


def normalize_pandas_for_lightgbm(df: Any) -> Any:
    """Gives Arrow-backed numbers and booleans, which LightGBM refuses, the nullable types of pandas.

    Args:
        df: A pandas frame, which is left as it is.
    """
    import pandas as pd

    prefixes = {"i": "Int", "u": "UInt", "f": "Float"}
    nullable = {}
    for name, dtype in df.dtypes.items():
        if isinstance(dtype, pd.ArrowDtype) and dtype.kind in "biuf":
            bits = max(8 * dtype.itemsize, 32 if dtype.kind == "f" else 8)
            nullable[name] = "boolean" if dtype.kind == "b" else f"{prefixes[dtype.kind]}{bits}"
    return df.astype(nullable) if nullable else df
