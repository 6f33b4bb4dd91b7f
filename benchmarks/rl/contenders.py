"""One contender of time_to_reward.py. It prints a marked line after each evaluation."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

from tasks import TASKS

MARK = "EVALUATED "


def announce(step, reward):
    print(f"\n{MARK}{json.dumps([step, reward])}", flush=True)


def run_trialhead(task, model, rows, held_out, options):
    import trialhead
    from trialhead import rl, train

    class Announce(train.UserCallback):
        def after_report(self, run_context, metrics, checkpoint):
            if metrics[0]["eval_step"] == metrics[0]["step"]:
                announce(metrics[0]["step"], metrics[0]["eval_reward"])

    trialhead.init(num_cpus=options.threads)
    rl.RLTrainer(
        model,
        rows,
        eval_dataset=held_out,
        reward=lambda completion, row: task.reward(completion, row["answer"]),
        algorithm=rl.GRPO(
            learning_rate=task.learning_rate,
            steps=task.max_steps,
            prompts_per_step=task.prompts,
            samples_per_prompt=task.samples,
            max_new_tokens=task.max_new_tokens,
            kl_coef=0.0,
        ),
        evaluation=rl.Evaluation(every=task.evaluate_every, temperature=task.eval_temperature),
        learners=train.ScalingConfig(resources_per_worker={"CPU": options.threads}),
        run_config=train.RunConfig(storage_path=options.folder, callbacks=[Announce()]),
        checkpoint_every=task.max_steps,
        measure_kl=False,  # TRL keeps no reference model at beta=0 either.
        seed=options.seed,
    ).fit()


def run_trl(task, model, rows, held_out, options):
    import torch
    from datasets import Dataset
    from transformers import AutoTokenizer, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def reward(completions, answer, **_):
        texts = [each if isinstance(each, str) else each[0]["content"] for each in completions]
        return list(map(task.reward, texts, answer))

    class Evaluate(TrainerCallback):
        """One batch, as trialhead's is. TRL's own evaluation would sample groups, and compute a loss too."""

        def on_step_end(self, args, state, control, model, **_):
            if state.global_step % task.evaluate_every == 0:
                prompts = [row["prompt"] for row in held_out]
                if not isinstance(prompts[0], str):
                    prompts = tokenizer.apply_chat_template(
                        prompts, add_generation_prompt=True, tokenize=False
                    )
                inputs = tokenizer(prompts, return_tensors="pt", padding=True)
                drawn = {"do_sample": True, "temperature": task.eval_temperature, "top_k": 0}
                with torch.no_grad():
                    tokens = model.eval().generate(
                        **inputs,
                        max_new_tokens=task.max_new_tokens,
                        pad_token_id=tokenizer.pad_token_id,
                        **drawn if task.eval_temperature else {"do_sample": False},
                    )
                model.train()
                texts = tokenizer.batch_decode(
                    tokens[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True
                )
                rewards = reward(texts, [row["answer"] for row in held_out])
                announce(state.global_step, sum(rewards) / len(rewards))

    config = GRPOConfig(
        output_dir=options.folder,
        learning_rate=task.learning_rate,
        lr_scheduler_type="constant",
        weight_decay=0.01,
        max_grad_norm=1.0,
        max_steps=task.max_steps,
        per_device_train_batch_size=task.prompts * task.samples,
        num_generations=task.samples,
        max_completion_length=task.max_new_tokens,
        beta=0.0,
        loss_type="dapo",  # Its name for the mean over all tokens.
        disable_dropout=True,
        seed=options.seed,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
        # These defaults suit a GPU, and would slow it down here.
        bf16=False,
        gradient_checkpointing=False,
        pad_to_multiple_of=None,
        model_init_kwargs={"dtype": "float32"},
    )
    data = Dataset.from_list(rows)
    GRPOTrainer(
        model, reward, args=config, train_dataset=data, processing_class=tokenizer, callbacks=[Evaluate()]
    ).train()


CONTENDERS = {"trialhead": run_trialhead, "trl": run_trl}


if __name__ == "__main__":
    given = SimpleNamespace(**json.loads(Path(sys.argv[2]).read_text()))
    CONTENDERS[sys.argv[1]](TASKS[given.task], given.model, given.rows, given.held_out, given)
