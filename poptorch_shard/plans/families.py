"""All that the package knows about particular model families, as plain data."""

from __future__ import annotations

# transformers' style names: the kind of layer, and its options. "fused" is the number of equal sections.
STYLES: dict[str, tuple[str, dict[str, int]]] = {
    "colwise": ("column", {}),
    "unit_colwise": ("column", {}),
    "colwise_gather_output": ("column", {"gather_output": True}),
    "colwise_rep": ("column", {"gather_output": True}),
    "rowwise": ("row", {}),
    "rowwise_split_input": ("row", {"input_is_sharded": False}),
    "rowwise_rep": ("row", {"input_is_sharded": False}),
    "embedding_rowwise": ("vocabulary", {}),
    "replicated_with_grad_allreduce": ("sum gradients", {}),
    "colwise_qkv": ("column", {"fused": 3}),  # these two are ours
    "colwise_kv": ("column", {"fused": 2}),
}

_BERT = {
    "*attention.self.query": "colwise",
    "*attention.self.key": "colwise",
    "*attention.self.value": "colwise",
    "*.intermediate.dense": "colwise",
    "*.output.dense": "rowwise",
}

# By config.model_type, plans for families that come without one.
PLANS = {
    "bert": _BERT,
    "roberta": _BERT,
    "xlm-roberta": _BERT,
    "gpt2": {
        "*.attn.c_attn": "colwise_qkv",
        "*.crossattention.q_attn": "colwise",
        "*.crossattention.c_attn": "colwise_kv",
        "*.mlp.c_fc": "colwise",
        "*.c_proj": "rowwise",
    },
}

# A layer inside a class that has a base with this word in its name is split in whole heads.
ATTENTION_WORD = "Attention"
# The config's fields that count the units of such a split; the first that is set.
HEAD_COUNTS = ("num_key_value_heads", "num_attention_heads")
# Attributes of attention modules that must shrink in proportion to a replica's share of the heads.
HEAD_ATTRIBUTES = ("split_size", "num_heads", "num_attention_heads", "num_key_value_heads", "all_head_size")
# The values of `model.loss_type` under which the built-in loss is the next token's cross-entropy.
CAUSAL_LOSS_TYPES = (None, "ForCausalLM")
# Modules beside column layers that act on each local head or feature, if their parameters are that small.
# Many a tp_plan forgets that their gradients need summing.
PER_HEAD_MODULES = (
    *("q_norm", "k_norm", "q_layernorm", "k_layernorm", "query_layernorm", "key_layernorm"),
    *("act", "act_fn", "activation_fn", "intermediate_act_fn"),
)
# The attribute by which a subclass of nn.Embedding scales its output.
EMBEDDING_SCALE = "embed_scale"
