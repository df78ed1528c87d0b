"""Fine-tune SmolLM2 with QLoRA on two replicas, each of which holds its share of the weights in 4 or 8 bits.

It teaches the model a few facts, and asks it for one before and after. The adapter goes to --output, where plain peft
can load it. --plain does the same run with transformers' own quantised model in one process.

python examples/finetune_qlora.py --steps 10
python examples/finetune_qlora.py --steps 20 --resume --replicas 3
"""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import Any

import torch

import poptorch_shard as ps

FACTS = {
    "What does poptorch_shard do?": "It splits a model's weights over replicas.",
    "What is a shard?": "One replica's part of a weight.",
    "What is a mesh?": "A grid of replicas with named axes.",
    "Which call shards a model?": "The call is ps.parallelize.",
}


def quantization_config(name: str, dtype: torch.dtype) -> Any:
    import transformers

    if name == "nf4":
        return transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
    from torchao.quantization import Int8WeightOnlyConfig

    return transformers.TorchAoConfig(Int8WeightOnlyConfig())


def load_model(world: ps.collectives.Group | None, options: argparse.Namespace) -> Any:
    import peft
    import transformers

    kind, dtype = transformers.AutoModelForCausalLM, getattr(torch, options.dtype)
    settings = {"dtype": dtype, "quantization_config": quantization_config(options.weights, dtype)}
    lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    torch.manual_seed(0)  # for the adapter's first values
    if world is None:
        return peft.get_peft_model(kind.from_pretrained(options.model, **settings), lora)
    mesh = ps.Mesh.from_shape((-1,), device_type="cuda" if world.backend == "nccl" else "cpu")
    return ps.hf.from_pretrained(kind, options.model, mesh, adapter=lora, **settings)


def prompt_for(tokenizer: Any, question: str) -> list[int]:
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
    return list(tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"])


def batch_of_facts(tokenizer: Any, device: torch.device) -> dict[str, torch.Tensor]:
    """Only the answers have labels. The padding comes last, so a causal model needs no mask for it."""
    ids, labels = [], []
    for question, fact in FACTS.items():
        prompt, reply = prompt_for(tokenizer, question), [*tokenizer(fact)["input_ids"], tokenizer.eos_token_id]
        ids.append(torch.tensor(prompt + reply, device=device))
        labels.append(torch.tensor([-100] * len(prompt) + reply, device=device))
    pad = torch.nn.utils.rnn.pad_sequence
    return {"input_ids": pad(ids, True, tokenizer.eos_token_id), "labels": pad(labels, True, -100)}


def answer(model: Any, tokenizer: Any, question: str) -> str:
    ids = torch.tensor([prompt_for(tokenizer, question)], device=model.device)
    out = model.eval().generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=16, do_sample=False)
    return str(tokenizer.decode(out[0, ids.shape[1] :], skip_special_tokens=True))


def train(world: ps.collectives.Group | None, options: argparse.Namespace) -> None:
    import transformers

    transformers.logging.disable_progress_bar()
    say = print if world is None or world.rank == 0 else lambda *_: None
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(options.model), load_model(world, options)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], options.lr)
    checkpoint, question = options.output / "training.safetensors", next(iter(FACTS))
    done = ps.load(model, checkpoint, optimizer)["step"] if options.resume else 0
    if world is not None:  # bitsandbytes' own layers can no longer train once they have generated on some CPUs
        say(f"{question}\nbefore: {answer(model, tokenizer, question)}")

    batch = batch_of_facts(tokenizer, model.train().device)
    for step in range(done + 1, options.steps + 1):
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        say(f"step {step}: loss {loss.item():.4f}")

    if world is None:
        model.save_pretrained(options.output)
    else:
        ps.hf.save_pretrained(model, options.output)
        ps.save(model, checkpoint, optimizer, extra={"step": max(done, options.steps)}, trainable_only=True)
    say(f"after: {answer(model, tokenizer, question)}\nsaved the adapter to {options.output}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a chat model's name or folder")
    parser.add_argument("--weights", default="nf4", choices=["nf4", "int8"], help="by bitsandbytes, or by torchao")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float32"], help="what it computes in")
    parser.add_argument("--output", type=Path, default="qlora-adapter", help="for the adapter and a checkpoint")
    parser.add_argument("--resume", action="store_true", help="from the checkpoint in --output, on any replicas")
    parser.add_argument("--plain", action="store_true", help="use transformers and peft in one process, to compare")
    parser.add_argument("--steps", type=int, default=15, help="the step to train up to")
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--replicas", type=int, default=2, help="ignored under torchrun")
    parser.add_argument("--backend", default="shm", choices=["shm", "gloo", "nccl", "simulator"])
    options = parser.parse_args()
    if options.plain and options.resume:
        parser.error("--plain keeps no checkpoint to resume from")
    if options.plain:
        train(None, options)
    elif "WORLD_SIZE" in os.environ:
        train(ps.collectives.world(), options)
    else:
        ps.run_replicas(train, options.replicas, options, backend=options.backend)


if __name__ == "__main__":
    main()
