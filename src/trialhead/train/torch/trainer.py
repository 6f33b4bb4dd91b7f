from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from trialhead.train.config import RunConfig, ScalingConfig, check_ours
from trialhead.train.data_parallel_trainer import DataParallelTrainer
from trialhead.train.torch.config import TorchConfig
from trialhead.train.validation import ValidationConfig


class TorchTrainer(DataParallelTrainer):
    """A `DataParallelTrainer` whose workers form a torch process group before the loop starts.

    Args:
        train_loop_per_worker: The function that every worker runs. It takes the config, or nothing.
        train_loop_config: Passed to that function.
        torch_config: The process group's backend and timeout.
        scaling_config: How many workers, and what each gets.
        run_config: Where the run is stored, and how it is retried. The same name resumes it.
        datasets: By name. Each worker reads its part with `train.get_dataset_shard(name)`.
        dataset_config: A `DataConfig`: which data sets are split among the workers.
        validation_config: A function that scores checkpoints in a process of its own.
        metadata: Refused. Pass values in the config.
        resume_from_checkpoint: Refused. Use the run's name again, or pass a checkpoint in the config.

    Example:
        >>> import torch
        >>> def loop():
        ...     model = train.torch.prepare_model(torch.nn.Linear(3, 1))
        ...     train.report({"output": model(torch.ones(3)).item()})
        >>> result = train.torch.TorchTrainer(loop, scaling_config=train.ScalingConfig(num_workers=2)).fit()
    """

    def __init__(
        self,
        train_loop_per_worker: Callable[..., Any],
        *,
        train_loop_config: Any = None,
        torch_config: TorchConfig | None = None,
        scaling_config: ScalingConfig | None = None,
        run_config: RunConfig | None = None,
        datasets: Mapping[str, Any] | None = None,
        dataset_config: Any = None,
        validation_config: ValidationConfig | None = None,
        metadata: None = None,
        resume_from_checkpoint: None = None,
    ) -> None:
        check_ours("torch_config", torch_config or TorchConfig(), TorchConfig)
        super().__init__(
            train_loop_per_worker,
            train_loop_config=train_loop_config,
            backend_config=torch_config or TorchConfig(),
            scaling_config=scaling_config,
            run_config=run_config,
            datasets=datasets,
            dataset_config=dataset_config,
            validation_config=validation_config,
            metadata=metadata,
            resume_from_checkpoint=resume_from_checkpoint,
        )
