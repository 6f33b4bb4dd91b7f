from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NoReturn, cast

from trialhead.train._boosting import refuse_legacy_arguments
from trialhead.train.config import RunConfig, ScalingConfig, check_ours
from trialhead.train.data_parallel_trainer import DataParallelTrainer
from trialhead.train.validation import ValidationConfig
from trialhead.train.xgboost.config import XGBoostConfig


class XGBoostTrainer(DataParallelTrainer):
    """A `DataParallelTrainer` whose workers form an XGBoost collective, so `xgboost.train` fits one model.

    Args:
        train_loop_per_worker: The function that every worker runs. It takes the config, or nothing.
        train_loop_config: Passed to that function.
        xgboost_config: How the workers communicate.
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
        >>> import xgboost
        >>> def loop():
        ...     rows = train.get_dataset_shard("train").to_pandas()
        ...     data = xgboost.DMatrix(rows[["x"]], rows["y"])
        ...     xgboost.train({}, data, 2, callbacks=[train.xgboost.RayTrainReportCallback()])
        >>> result = train.xgboost.XGBoostTrainer(loop, datasets={"train": {"x": [0, 1], "y": [0, 2]}}).fit()
    """

    def __init__(
        self,
        train_loop_per_worker: Callable[..., Any] | None = None,
        *,
        train_loop_config: Any = None,
        xgboost_config: XGBoostConfig | None = None,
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
            "xgboost", label_column=label_column, params=params, num_boost_round=num_boost_round
        )
        check_ours("xgboost_config", xgboost_config or XGBoostConfig(), XGBoostConfig)
        super().__init__(
            cast("Callable[..., Any]", train_loop_per_worker),
            train_loop_config=train_loop_config,
            backend_config=xgboost_config or XGBoostConfig(),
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
