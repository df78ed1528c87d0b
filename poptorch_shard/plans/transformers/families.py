"""All that the package knows about particular model families, as plain data."""

from __future__ import annotations

from typing import NamedTuple

# Models that have a plan of their own

# transformers' style names: the kind of layer, and the number of its equal sections.
LATENT_KEY = "mla_kv_a_proj"
STYLES = {
    **dict.fromkeys(["colwise", "unit_colwise"], ("column", 1)),
    **dict.fromkeys(["colwise_gather_output", "colwise_rep"], ("gathered column", 1)),
    "rowwise": ("row", 1),
    **dict.fromkeys(["rowwise_split_input", "rowwise_rep"], ("gathered row", 1)),
    "replicated_with_grad_allreduce": ("sum gradients", 1),
    **dict.fromkeys(["embedding_rowwise", LATENT_KEY, "replicate", "local_params"], ("other", 1)),
    "colwise_qkv": ("column", 3),  # these two are ours
    "colwise_halves": ("column", 2),
}

_BERT = {
    "*attention.self.query": "colwise",
    "*attention.self.key": "colwise",
    "*attention.self.value": "colwise",
    "*.intermediate.dense": "colwise",
    "*.output.dense": "rowwise",
}

# By config.model_type, plans that stand in for a tp_plan.
PLANS = {
    "bert": _BERT,
    "roberta": _BERT,
    "xlm-roberta": _BERT,
    "gpt2": {
        "*.attn.c_attn": "colwise_qkv",
        "*.crossattention.q_attn": "colwise",
        "*.crossattention.c_attn": "colwise_halves",
        "*.mlp.c_fc": "colwise",
        "*.c_proj": "rowwise",
    },
}

# By family and layer, better styles than those with which its own plan gathers the features.
_FUSED_MLP = {"gate_up_proj": "colwise_halves", "down_proj": "rowwise"}
_FUSED_ATTENTION = {"qkv_proj": "colwise_qkv", "o_proj": "rowwise"}
_ATTENTION = {"q_proj": "colwise", "k_proj": "colwise", "v_proj": "colwise", "o_proj": "rowwise"}
HAS_WIDE_NORMS = ("flex_olmo", "minimax_m2", "olmo2", "olmo3", "olmoe")
NEEDS_NO_GATHER = {
    **dict.fromkeys(["glm", "glm4"], _FUSED_MLP),
    "phi3": {**_FUSED_ATTENTION, **_FUSED_MLP},
    **dict.fromkeys(HAS_WIDE_NORMS, _ATTENTION),
}
# Those norms act on all heads together. Each follows this layer.
WIDE_NORMS = {"q_norm": "q_proj", "k_norm": "k_proj"}
# By family, the fields of the config from which attention reads its number of heads.
CONFIG_COUNTS = {"phi3": ("config.num_attention_heads",)}

# A layer inside a class that has a base with this word in its name, or a `GROUP_SIZE`, is split in whole heads.
ATTENTION_WORD = "Attention"
# The config's fields that count the units of such a split; the first that is set.
HEAD_COUNTS = ("num_key_value_heads", "num_attention_heads")
# An attribute of attention that counts them instead: the groups of heads whose queries, keys and values lie together.
FUSED_GROUPS = "mp_num"
# The attributes of such attention that shrink. Its code was written to run on a share with all others as they are.
HEAD_ATTRIBUTES = ("split_size", "num_heads", "num_attention_heads", "num_key_value_heads", "all_head_size")
# In latent attention, what comes before the column layers, and the one of those that reads the latent.
LATENT_MODULES, LATENT_READER = ("q_a_proj", "q_a_layernorm", "kv_a_layernorm"), "kv_b_proj"

# Sublayers that no such plan names


class LayerNames(NamedTuple):
    """The paths of a sublayer's column layers and of its row layer. Each column layer has `fused` equal sections."""

    columns: tuple[str, ...]
    row: str
    fused: int = 1
    only: str | None = None  # the one family that has these names


ATTENTION = (
    *(LayerNames(("q_proj", "k_proj", "v_proj"), row) for row in ("o_proj", "out_proj", "proj", "projection_layer")),
    *(LayerNames(("query", "key", "value"), row) for row in ("dense", "output")),
    LayerNames(("self.query", "self.key", "self.value"), "output.dense"),
    LayerNames(("attention.query", "attention.key", "attention.value"), "output.dense"),
    LayerNames(("q", "k", "v"), "o"),
    LayerNames(("q_lin", "k_lin", "v_lin"), "out_lin"),
    *(LayerNames(("qkv",), row, fused=3) for row in ("proj", "projection")),
    *(LayerNames(("Wqkv",), row, fused=3) for row in ("Wo", "out_proj")),
    LayerNames(("query_key_value",), "dense"),  # these two keep each group's queries, key and value together
    LayerNames(("c_attn",), "c_proj", only="gpt_bigcode"),
    LayerNames(("c_attn",), "c_proj", fused=3),
)
MLPS = (
    LayerNames(("gate_proj", "up_proj"), "down_proj"),
    LayerNames(("gate_up_proj",), "down_proj", fused=2),
    LayerNames(("up_proj",), "down_proj"),
    LayerNames(("fc1",), "fc2"),
    LayerNames(("intermediate.dense",), "output.dense"),
    LayerNames(("wi_0", "wi_1"), "wo"),
    LayerNames(("wi",), "wo"),
    LayerNames(("Wi",), "Wo", fused=2),
    LayerNames(("w1", "w3"), "w2"),
    LayerNames(("lin1",), "lin2"),
    LayerNames(("linear1",), "linear2"),
    LayerNames(("linear_fc1",), "linear_fc2"),
    LayerNames(("dense_h_to_4h",), "dense_4h_to_h"),
    LayerNames(("intermediate_dense",), "output_dense"),
    LayerNames(("c_fc",), "c_proj"),
    LayerNames(("fc_in",), "fc_out"),
    LayerNames(("ffn",), "ffn_output"),
)
# The folders of transformers.models whose sublayers with these names are split. Names alone do not show what the code
# between the layers does, so add one only once `make test-families` finds that it matches.
LISTED = frozenset(
    """
    aimv2 albert altclip audio_spectrogram_transformer axk2 bart beit bert bert_generation big_bird bigbird_pegasus
    biogpt blenderbot blenderbot_small blip bloom camembert canary canine chinese_clip clip clipseg cohere_asr
    colmodernvbert convbert cosmos3_edge data2vec deberta deberta_v2 deepseek_v32 deepseek_vl deit diffllama dinov2
    dinov2_with_registers dinov3_vit distilbert donut dpr dpt electra encoder_decoder ergo ernie esm exaone4_5
    exaone_moe falcon falcon_h1 flaubert flava flint fnet fuyu git glm4_moe_lite glm4v glm4v_moe glm5_next glm_moe_dsa
    glm_ocr glmasr got_ocr2 gpt_bigcode gpt_neo gpt_neox_japanese gpt_oss granite_docling groupvit gte higgs_audio_v2
    hubert hunyuan_v1_dense hy_v4 idefics2 idefics3 ijepa imagegpt internvl jamba jina_embeddings_v3 lasr layoutlm led
    lfm2_moe lfm3_vl llama4 llava_onevision1_5 longformer longt5 luke m2m_100 marian markuplm mbart megatron_bert
    metaclip_2 minimax_m3_vl mlcd mllama modernbert modernbert_decoder modernvbert moss_transcribe_diarize mpnet mpt mra
    mt5 mvp nemotron3_5_asr nemotron3_5_transcribe nemotron3_diarization nemotron_asr_streaming nemotron_h nllb_moe
    nomic_bert nystromformer openai openai_privacy_filter opt ovis2 owlv2 owlvit parakeet pegasus pegasus_x persimmon
    pixio pixtral plbart pop2piano qianfan_ocr qwen2_5_vl qwen2_audio qwen2_moe qwen2_vl qwen3_5 qwen3_5_moe qwen3_vl
    qwen3_vl_moe qwen4 qwen4_moe radio recurrent_gemma rembert roberta_prelayernorm roc_bert roformer sam3
    sam3_lite_text sapiens2 sew sew_d siglip siglip2 slanext smolvlm solar_open speech_encoder_decoder speech_to_text
    speecht5 splinter stablelm swin swinv2 switch_transformers t5 t5gemma tapas timesformer tipsv2 trocr ultravbert umt5
    unispeech unispeech_sat videomae videomt videoprism vilt vision_encoder_decoder vision_text_dual_encoder visual_bert
    vit vit_mae vit_msn vitdet vivit voxtral wav2vec2 wav2vec2_bert wav2vec2_conformer wavlm whisper x_clip xglm xlm
    xlm_roberta_xl xmod yolos yoso zaya
    """.split()  # noqa: SIM905
)

# Those of them whose attention has known names, but code that needs all heads.
MLP_ONLY: tuple[str, ...] = (
    "big_bird",
    "bigbird_pegasus",
    "blip",
    "groupvit",
    "led",
    "pegasus_x",
    "sam3",
    "sam3_lite_text",
)
MLP_ONLY += ("speecht5", "trocr")
# Those whose query layer makes a gate after each head's query.
GATED_QUERIES = ("qwen4", "qwen4_moe")
# Those with a head that multiplies by the embedding's weight itself.
WHOLE_VOCABULARY = ("deberta", "deberta_v2")

# Attributes of such attention: its number of heads or else their size, and how many of them share a key.
QUERY_HEADS = ("num_heads", "num_attention_heads", "n_heads", "n_head")
HEAD_SIZES = ("head_dim", "attention_head_size", "head_size")
GROUP_SIZE = "num_key_value_groups"
# Those that shrink with a replica's share of the heads; the second kind only if it is the width of all heads.
KEY_HEADS = ("num_key_value_heads", "num_kv_heads")
COUNT_ATTRIBUTES: tuple[str, ...] = (*QUERY_HEADS, *KEY_HEADS)
WIDTH_ATTRIBUTES = ("all_head_size", "inner_dim", "embed_dim", "split_size")
# The arguments of attention that may bring a bias for each head or a learned one, and the families that have another,
# such as ALiBi's.
MASKS = ("attention_mask", "encoder_attention_mask", "mask")
PER_HEAD_ARGUMENTS = {"bloom": "alibi", "mpt": "position_bias", "mpnet": "position_bias"}
# Members beside a sublayer's layers that act before or after them: patterns for attention and for MLPs.
BESIDE_ATTENTION = "LayerNorm|indexer"  # the second chooses the keys that all heads attend to
BESIDE_MLP = r".*(attn|attention).*|(final_|full_layer_)?layer_norm\d?|(pre_|post_projection_)?norm\d?|proj"
# A sublayer in which all these attributes exceed these values multiplies by slices of its dense weights.
READS_OWN_WEIGHTS = {"slow_but_exact": 0, "pretraining_tp": 1}
# Experts say their form in attributes, whatever their family. These do not.
EXPERTS_FORMS = {"transformers.models.llama4.modeling_llama4.Llama4TextExperts": {"is_transposed": True}}
# The name under which peft's adapters hold the module that they wrap.
WRAPPED = "base_layer"

# Both kinds

# The families in which a replica may have a part of a group of query heads. Their attention finds its function in
# transformers' table, and nothing else in it relates queries to keys. The tests of balance check each of them.
DEALT = frozenset(
    """
    apertus arcee cohere cohere2 ernie4_5 ernie4_5_moe exaone4 flex_olmo gemma gemma2 gemma3 glm glm4 glm4_moe gpt_oss
    granite granitemoe helium hunyuan_v1_dense hunyuan_v1_moe jamba llama llama4 minimax_m2 ministral ministral3 mistral
    mixtral olmo olmo2 olmo3 olmoe phi phi3 phimoe qwen2 qwen2_5_vl qwen2_moe qwen2_vl qwen3 qwen3_5 qwen3_5_moe
    qwen3_moe qwen3_next qwen3_vl qwen3_vl_moe seed_oss smollm3 stablelm starcoder2 vaultgemma
    """.split()  # noqa: SIM905
)
# The column layers of that attention, in sorted order, and the one that makes only queries.
QUERIES_AND_KEYS, QUERY_LAYER = (["k_proj", "q_proj", "v_proj"], ["qkv_proj"]), "q_proj"
# The arguments of an attention function, other than the mask, that have an entry for each query head.
PER_HEAD_OPTIONS = ("s_aux", "position_bias")
# Parameters and embeddings in attention whose last dim has an entry for each head.
PER_HEAD_TENSORS = ("sinks", "relative_attention_bias")
# By family, an argument of attention that comes from learned weights, and that all heads use.
LEARNED_ARGUMENTS = dict.fromkeys(["mlcd", "llava_onevision1_5"], "position_embeddings")
# The values of `model.loss_type` under which the built-in loss is the next token's cross-entropy.
CAUSAL_LOSS_TYPES = (None, "ForCausalLM")
# Modules beside column layers that act on each local head or feature, if their parameters are that small.
# Many a tp_plan forgets that their gradients need summing.
PER_HEAD_MODULES = (
    *("q_norm", "k_norm", "q_layernorm", "k_layernorm", "query_layernorm", "key_layernorm"),
    *("act", "act_fn", "activation_fn", "intermediate_act_fn"),
)
# The names under which an MLP holds its activation.
ACTIVATION = r"(.*_)?(act|activation|gelu)(_fn|_impl|_function)?"
# The attribute by which a subclass of nn.Embedding scales its output.
EMBEDDING_SCALE = "embed_scale"
# The output that holds the cache, and the argument that takes it, in different versions.
CACHE_NAMES = ("cache", "past_key_values")
