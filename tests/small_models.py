"""Builds any transformers architecture small, with inputs for it, by the names of its settings and arguments."""

import inspect
import itertools
import re

import torch
import transformers
from transformers import CONFIG_MAPPING
from transformers.models.auto import modeling_auto

WORDS, LENGTH, PIXELS, MOST_WEIGHTS = 99, 6, 32, 3_000_000
# The class to build is the first that one of these has for the architecture.
HEADS = ["SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "IMAGE_TEXT_TO_TEXT", "MASKED_LM", "CAUSAL_LM"]
TABLES = [getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES") for head in HEADS]
TABLES += [modeling_auto.MODEL_MAPPING_NAMES]
TABLES += [table for name, table in sorted(vars(modeling_auto).items()) if re.fullmatch("MODEL_.*_NAMES", name)]

# The first pattern that matches all of an int setting's name gives its new value. On 3 replicas, 4 heads are uneven,
# and 2 groups of them leave one replica without any.
SIZES = {
    r"num_feat_extract_layers": None,
    r".*(key_value_heads|kv_heads)": 2,
    r"(.*_)?(num|n)_(.*_)?heads?|(.*_)?attention_heads": 4,
    r"qk_(no|ro)pe_head_dim": 4,
    r".*head_(dim|size)|d_kv|d_head|kv_channels": 8,
    r"rotary_dim": 4,
    r".*per_tok(en)?|moe_top_?k|moe_k|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace|.*shared_experts": 1,
    r"(.*_)?(num|n)_(.*_)?experts": 4,
    r"num_(kv_shared|nextn_predict|mtp)_layers": 0,
    r"(.*_)?(num|n)_(.*_)?layers?|(en|de)coder_layers|depth": 2,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|mlp_dim|intermediate_dim).*|d_ff|n_inner|d_inner|dff": 56,
    r".*lora_rank": 16,
    r".*(hidden_size|hidden_dim|embed_dim|embedding_size|embedding_dim|projection_dim|proj_dim).*": 32,
    r"d_model|n_embd|dim|emb_dim|d_embed": 32,
    r".*vocab_size.*": WORDS,
    r"mm_tokens_per_image|num_query_tokens|resampler_n_latents": 4,
    r"(pretrain_)?image_size|max_img_size": PIXELS,
    r"patch_size": 8,
    r"max_source_positions": 16,
    # What is small beside the blocks at real sizes, and would outweigh them here.
    r"project_dim|entity_emb_size|embedding_rank|output_dim|output_channels|conv_channels|latent_channels": 32,
    r"rel_extent|latent_query_num|num_conv_pos_embeddings|mamba_d_state": 16,
    r"max_position_embeddings|n_positions|max_target_positions": 64,
}
SPEECH = ("audioflamingo3_encoder", "nemotron3_5_transcribe_asr_audio", "nemotron3_diarization_audio")
SWIN = ("swin", "swinv2", "donut-swin", "maskformer-swin")
# What the patterns cannot guess, by `model_type`.
SETTINGS = {
    "audio-spectrogram-transformer": {"max_length": 32, "num_mel_bins": 32},
    "codegen": {"n_head": 8, "n_embd": 64},  # more heads than its fused layer has groups
    "data2vec-audio": {"num_conv_pos_embeddings": 5},  # which here counts layers
    "glm_image_vqmodel": {"num_embeddings": WORDS},
    "higgs_audio_v2": {"codebook_size": 16, "audio_stream_bos_id": 14, "audio_stream_eos_id": 15},
    "slanext": {"post_conv_in_channels": 32, "post_conv_out_channels": 32, "max_text_length": 4},
    **{kind: {"num_mel_bins": 8} for kind in SPEECH},
    "falcon": {"num_kv_heads": 4},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "esm": {"pad_token_id": 1, "mask_token_id": 3},
    "esmc": {"num_key_value_heads": 4},
    "zaya": {"num_experts_per_tok": 1},
    "kolibri1_1": {"head_dim": 16},
    "neomme": {"head_dim": 16},
    "longcat_flash": {"head_dim": 4},
    "gemma3n_text": {
        "hidden_size_per_layer_input": 8,
        "activation_sparsity_pattern": [0.0, 0.0],
        "intermediate_size": 56,
    },
    "moonshine": {"encoder_num_key_value_heads": 4, "decoder_num_key_value_heads": 4},
    "nemotron_h": {"n_groups": 1, "ssm_state_size": 8},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "recurrent_gemma": {"num_hidden_layers": 3, "lru_width": 32},
    "wav2vec2-bert": {"feature_projection_input_dim": 80},
    "glm4v_moe_text": {"head_dim": 16},
    **{kind: {"indexer_kv_heads": 1} for kind in ("qwen4_text", "qwen4_moe_text")},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "mllama_vision_model": {"intermediate_layers_indices": [0], "vision_output_dim": 64},
    "xmod": {"default_language": "en_XX"},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": {"attn_layer_indices": [1]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "llama4_vision_model": {
        "intermediate_size": 128,
        "vision_output_dim": 32,
        "projector_input_dim": 32,
        "projector_output_dim": 32,
    },
    **{kind: {"embed_dim": 16, "depths": [1, 1], "num_heads": [2, 4], "window_size": 2} for kind in SWIN},
}
# Architectures that join any others, and those to give them.
PARTS = {
    "encoder-decoder": {"encoder": "bert", "decoder": "bert"},
    "vision-encoder-decoder": {"encoder": "vit", "decoder": "trocr"},
    "speech-encoder-decoder": {"encoder": "wav2vec2", "decoder": "bart"},
}


def architectures():
    """The name of a class for each `model_type`."""
    names = {kind: name for table in reversed(TABLES) for kind, name in table.items()}
    return {kind: name if isinstance(name, str) else name[0] for kind, name in sorted(names.items())}


def small_settings(config):
    """The arguments that make a small config of this kind."""
    settings, layers = {}, vars(config).get(config.attribute_map.get("num_hidden_layers", "num_hidden_layers"))
    for name, value in vars(config).items():
        size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = {**small_settings(value), **({"model_type": value.model_type} if value.model_type else {})}
        elif type(value) is int and re.search("token_(id|index)$", name):
            settings[name] = value if value < 3 else 3 + len(settings) % 40
        elif size is not None and (
            type(value) is int or (value is None and re.search("expert|head_dim|key_value|vocab", name))
        ):
            settings[name] = size if value is None or value > 0 else value
        elif isinstance(value, (list, tuple)) and len(value) == layers and name.endswith(("types", "type", "layers")):
            settings[name] = [value[0], next((kind for kind in value if kind != value[0]), value[0])]
        elif name in ("image_size", "patch_size", "tubelet_size") and isinstance(value, (list, tuple)):
            settings[name] = [*value[:-2], *[size or 8] * 2]
        elif name == "conv_dim" and isinstance(value, (list, tuple)):
            settings[name] = [8] * len(value)
        elif name == "rope_parameters" and re.search("vl|omni|glm4v|glm_image|cosmos|ocr|qwen3_5", config.model_type):
            settings[name] = {**(value or {}), "mrope_section": [2, 1, 1]}
    if "vision" in (config.model_type or "") or config.base_config_key == "vision_config":
        settings.pop("rope_parameters", None)
    if "kv_lora_rank" in settings:  # latent attention derives its head sizes
        settings = {name: value for name, value in settings.items() if name not in ("head_dim", "qk_head_dim")}
        settings.update(num_key_value_heads=4)
    return {**settings, **SETTINGS.get(config.model_type, {})}


def small_model(kind, name=None, **options):
    """A model in eval mode. None of its weights is zero or one, behind which a fault could hide."""
    make = getattr(transformers, name or architectures()[kind])
    described = make.config_class
    parts = {
        name: {"model_type": each, **small_settings(CONFIG_MAPPING[each]())}
        for name, each in PARTS.get(kind, {}).items()
    }
    if "decoder" in parts:
        parts["decoder"].update(is_decoder=True, add_cross_attention=True)
    config = described(**{**(parts or small_settings(described())), **options})
    with torch.device("meta"):
        if (count := make._from_config(config).num_parameters()) > MOST_WEIGHTS:
            raise ValueError(f"it still has {count:,} weights")
    torch.manual_seed(0)
    model = make._from_config(config, dtype=torch.float32, experts_implementation="eager").eval()
    with torch.no_grad():
        for parameter in filter(torch.is_floating_point, model.parameters()):
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model


def possible_inputs(model):
    """Keyword arguments that the model may accept, the fullest first."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    parts = [config, *(part for part in vars(config).values() if isinstance(part, transformers.PreTrainedConfig))]
    generator = torch.Generator().manual_seed(0)

    def setting(*names, default=None):
        values = (getattr(part, name, None) for name in names for part in parts)
        return next((value for value in values if type(value) is int), default)

    def noise(*shape):
        return torch.randn(shape, generator=generator)

    def own(**inputs):
        return {name: x for name, x in inputs.items() if name in takes}

    ids = torch.randint(50, WORDS, (2, LENGTH), generator=generator)
    decoder = own(decoder_input_ids=ids[:, :4].flip(0))
    text = own(input_ids=ids, attention_mask=(torch.arange(LENGTH) < torch.tensor([[LENGTH], [4]])).long())
    channels, side = setting("num_channels", default=3), setting("image_size", default=PIXELS)
    frames, bins = setting("num_frames", default=1), setting("num_mel_bins", "feature_size", default=80)
    images = [own(pixel_values=noise(2, *lead, channels, side, side)) for lead in ((), (frames,))]
    if "image_grid_thw" in takes or "grid_thw" in takes:  # the patches come flattened
        width = 3 * setting("temporal_patch_size", default=1) * setting("patch_size") ** 2
        grid = torch.tensor([[1, 4, 4]] * 2)
        images = [own(pixel_values=noise(32, width), image_grid_thw=grid)]
        images = [own(hidden_states=noise(32, width), grid_thw=grid)] if "grid_thw" in takes else images
    if "aspect_ratio_ids" in takes:  # each image has tiles
        tiles = {"aspect_ratio_ids": torch.ones(2, 1).long(), "aspect_ratio_mask": torch.ones(2, 1, 4).long()}
        images = [own(pixel_values=noise(2, 1, 4, channels, side, side), **tiles)]
    if "spatial_shapes" in takes:
        layout = {"spatial_shapes": torch.full((2, 2), 4), "pixel_attention_mask": torch.ones(2, 16).long()}
        images = [own(pixel_values=noise(2, 16, 3 * setting("patch_size") ** 2), **layout)]
    images += [own(pixel_values_videos=noise(2, frames, channels, side, side))]
    sounds = [own(input_features=noise(2, *shape)) for shape in ((bins, 32), (32, bins))]
    sounds += [own(input_values=noise(2, *shape)) for shape in ((2000,), (setting("max_length", default=8), bins))]

    token = setting("image_token_id", "image_token_index")
    for count, image, sized in itertools.product((4, 16, 17, 1), images[:2], (False, True)) if token else ():
        marked = torch.cat([ids[:, :1], torch.full((2, count), token), ids], 1)
        extra = own(mm_token_type_ids=(marked == token).int(), image_sizes=torch.full((2, 2), side) if sized else None)
        yield {"input_ids": marked, **{name: x for name, x in extra.items() if x is not None}, **image, **decoder}
    for other in filter(None, [*images, *sounds]):
        yield {**text, **other, **decoder}
        yield {**other, **decoder}
    yield {**text, **decoder}
