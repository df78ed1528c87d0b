"""Fine-tune a Hugging Face language model on a text file, save it, and generate a sample.

Run it again with more --steps to resume from the checkpoint, on any number of replicas.

python examples/finetune_lm.py --text my.txt --steps 20 --export my-model
torchrun --nproc-per-node 4 examples/finetune_lm.py --data-parallel 2 --steps 40
"""

from __future__ import annotations

import argparse
import os
from pathlib import Path

import torch
from tqdm import trange

import poptorch_shard as ps


def replica(world: ps.collectives.Group, options: argparse.Namespace) -> None:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    say = print if world.rank == 0 else lambda *_: None
    device = "cuda" if world.backend == "nccl" else "cpu"
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer(options.text.read_text(encoding="utf-8-sig", errors="replace")).input_ids)
    if len(tokens) < options.length:
        raise ValueError(f"{options.text} has {len(tokens)} tokens; use a longer text, or a smaller --length")

    mesh = ps.Mesh.from_shape((options.data_parallel, -1), ("data", "tensor"), device)
    model = ps.hf.from_pretrained(transformers.AutoModelForCausalLM, options.model, mesh, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr, fused=True)
    done = ps.load(model, options.checkpoint, optimizer)["step"] if options.checkpoint.exists() else 0
    if done:
        say(f"resumed from step {done}")

    step = ps.training_model(model.train(), optimizer, mesh, max_grad_norm=1.0)
    windows = tokens.unfold(0, options.length, 1)
    for index in (progress := trange(done, options.steps, disable=world.rank > 0)):
        batch = windows[torch.randint(len(windows), (options.batch,), generator=torch.Generator().manual_seed(index))]
        progress.set_postfix(loss=f"{step(batch, labels=batch).item():.3f}")
        if (index + 1) % options.save_every == 0 or index + 1 == options.steps:
            ps.save(model, options.checkpoint, optimizer, extra={"step": index + 1})
    if done < options.steps:
        say(f"saved step {options.steps} to {options.checkpoint}")
    if options.export:
        ps.hf.save_pretrained(model, options.export)
        if world.rank == 0:
            tokenizer.save_pretrained(options.export)
        say(f"exported the model to {options.export}")

    prompt = tokenizer(options.prompt, return_tensors="pt").to(device)
    sample = model.eval().generate(**prompt, max_new_tokens=40, do_sample=True, pad_token_id=tokenizer.eos_token_id)
    say(f"sample: {tokenizer.decode(sample[0])}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    parser.add_argument("--text", type=Path, default=Path(__file__).parent.parent / "README.md")
    parser.add_argument("--checkpoint", type=Path, default=Path("finetuned.safetensors"))
    parser.add_argument("--export", type=Path, help="a folder for the final model, which transformers can load")
    parser.add_argument("--prompt", default="Tensor parallelism")
    parser.add_argument("--steps", type=int, default=20, help="the step to train up to")
    parser.add_argument("--save-every", type=int, default=100)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--lr", type=float, default=1e-4, help="a resumed run keeps its checkpoint's")
    parser.add_argument("--replicas", type=int, default=2, help="ignored under torchrun")
    parser.add_argument("--backend", default="shm", choices=["shm", "gloo", "nccl", "simulator"])
    parser.add_argument("--data-parallel", type=int, default=1, help="the size of the mesh's data axis")
    options = parser.parse_args()
    if min(options.save_every, options.batch, options.length - 1) < 1:
        parser.error("--save-every and --batch must be at least 1, and --length at least 2")
    if not options.text.is_file():
        parser.error(f"there is no text file at {options.text}")
    if "WORLD_SIZE" in os.environ:
        replica(ps.collectives.world(), options)
    else:
        ps.run_replicas(replica, options.replicas, options, backend=options.backend)


if __name__ == "__main__":
    main()
