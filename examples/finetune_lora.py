"""Fine-tune SmolLM2 with LoRA through ps.hf.Trainer, on a mesh of 2 data replicas x 2 tensor replicas.

The adapter goes to --output, where plain peft can load it. --plain does the same run with plain Trainer in one process.

python examples/finetune_lora.py --text my.txt --steps 20
torchrun --nproc-per-node 4 examples/finetune_lora.py --text my.txt --steps 40 --resume
"""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import Any

import torch

import poptorch_shard as ps


def train(world: ps.collectives.Group | None, options: argparse.Namespace) -> None:
    import peft
    import transformers

    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    text = options.text.read_text(encoding="utf-8-sig", errors="replace")
    lines = [tokenizer(line, truncation=True, max_length=options.length) for line in text.splitlines()]
    samples = [line for line in lines if len(line["input_ids"]) > 1]
    if len(samples) < 2 * options.batch:
        raise ValueError(f"{options.text} has {len(samples)} lines of text; use a longer one, or a smaller --batch")

    kind, lora = (
        transformers.AutoModelForCausalLM,
        peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    on_gpu = world is not None and world.backend == "nccl"
    torch.manual_seed(0)  # for the adapter's first values
    model: Any
    if world is None:
        model = peft.get_peft_model(kind.from_pretrained(options.model, dtype=torch.float32), lora)
    else:
        mesh = ps.Mesh.from_shape((options.data_parallel, -1), ("data", "tensor"), "cuda" if on_gpu else "cpu")
        model = ps.hf.from_pretrained(kind, options.model, mesh, adapter=lora, dtype=torch.float32)

    rows = options.batch if world is None else options.batch // options.data_parallel
    arguments = transformers.TrainingArguments(
        options.output,
        max_steps=options.steps,
        learning_rate=options.lr,
        lr_scheduler_type="constant",
        per_device_train_batch_size=rows,
        per_device_eval_batch_size=rows,
        logging_steps=1,
        save_steps=options.save_every,
        save_total_limit=2,
        use_cpu=not on_gpu,
    )
    trainer = (transformers.Trainer if world is None else ps.hf.Trainer)(
        model=model,
        args=arguments,
        train_dataset=samples[options.batch :],
        eval_dataset=samples[: options.batch],
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    )
    trainer.train(resume_from_checkpoint=options.resume)
    held_out = trainer.evaluate()["eval_loss"]
    trainer.save_model()
    if trainer.is_world_process_zero():
        print("losses:", *(f"{log['loss']:.6f}" for log in trainer.state.log_history if "loss" in log))
        print(f"held-out loss: {held_out:.6f}\nsaved the adapter to {options.output}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name on the hub, or a folder")
    parser.add_argument("--text", type=Path, default=Path(__file__).parent.parent / "README.md", help="a sample a line")
    parser.add_argument("--output", default="lora-adapter", help="a folder for the adapter and its checkpoints")
    parser.add_argument("--resume", action="store_true", help="from the last checkpoint in --output, on any mesh")
    parser.add_argument("--plain", action="store_true", help="use plain Trainer in one process, to compare")
    parser.add_argument("--steps", type=int, default=10, help="the step to train up to")
    parser.add_argument("--save-every", type=int, default=100)
    parser.add_argument("--batch", type=int, default=4, help="the samples of one step, over all data replicas")
    parser.add_argument("--length", type=int, default=32, help="the most tokens of a sample")
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--replicas", type=int, default=4, help="ignored under torchrun")
    parser.add_argument("--backend", default="shm", choices=["shm", "gloo", "nccl", "simulator"])
    parser.add_argument("--data-parallel", type=int, default=2, help="the size of the mesh's data axis")
    options = parser.parse_args()
    if min(options.batch, options.data_parallel, options.length - 1) < 1 or options.batch % options.data_parallel:
        parser.error("--batch must be a positive multiple of --data-parallel, and --length at least 2")
    if not options.text.is_file():
        parser.error(f"there is no text file at {options.text}")
    if options.plain:
        train(None, options)
    elif "WORLD_SIZE" in os.environ:
        train(ps.collectives.world(), options)
    else:
        ps.run_replicas(train, options.replicas, options, backend=options.backend)


if __name__ == "__main__":
    main()
