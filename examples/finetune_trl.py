"""Fine-tune SmolLM2-135M-Instruct with TRL's SFTTrainer and LoRA, on a tensor axis.

It prints the losses beside those of plain TRL in one process. The adapter goes to --output, where plain peft loads it.

pip install ".[models]" trl
python examples/finetune_trl.py --steps 4
"""

from __future__ import annotations

import argparse
import tempfile
from typing import Any

import torch

import poptorch_shard as ps


def conversations(count: int) -> list[dict[str, Any]]:
    """Questions and answers, in TRL's format."""
    return [
        {
            "prompt": [{"role": "user", "content": f"Split {6 * n} features over {n} replicas."}],
            "completion": [{"role": "assistant", "content": f"Each of the {n} replicas holds a shard of 6."}],
        }
        for n in range(2, 2 + count)
    ]


def train(group: ps.collectives.Group | None, options: argparse.Namespace, output: str) -> list[float]:
    """The loss of each step. Without a group, the model is dense."""
    import datasets
    import peft
    import transformers
    import trl

    class ShardedTrainer(trl.SFTTrainer, ps.hf.Trainer):
        """TRL's trainer, on the model's mesh."""

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    kind = transformers.AutoModelForCausalLM
    lora = peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
    if group is None:
        model = kind.from_pretrained(options.model, dtype=torch.float32)
    else:
        model = ps.hf.from_pretrained(kind, options.model, ps.Mesh.from_shape((-1,)), dtype=torch.float32)
    arguments = trl.SFTConfig(
        output,
        max_steps=options.steps,
        learning_rate=1e-3,
        per_device_train_batch_size=2,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        report_to=[],
        bf16=False,
        use_cpu=True,
    )
    trainer = (trl.SFTTrainer if group is None else ShardedTrainer)(
        model=model,
        args=arguments,
        peft_config=lora,
        train_dataset=datasets.Dataset.from_list(conversations(2 * options.steps)),
        processing_class=transformers.AutoTokenizer.from_pretrained(options.model),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    trainer.save_model()
    return [log["loss"] for log in trainer.state.log_history if "loss" in log]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--output", default="sft-adapter", help="a folder for the adapter")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--replicas", type=int, default=2)
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    sharded = ps.run_replicas(train, options.replicas, options, options.output, backend="shm")[0]
    with tempfile.TemporaryDirectory() as scratch:
        dense = train(None, options, scratch)
    print(f"step  {options.replicas} replicas     dense")
    for step, (ours, theirs) in enumerate(zip(sharded, dense), 1):
        print(f"{step:4}  {ours:10.5f}  {theirs:8.5f}")
    print(f"saved the adapter to {options.output}")


if __name__ == "__main__":
    main()
