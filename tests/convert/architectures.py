"""Small models of many architectures, built from their configurations, and one step of each."""

import functools

import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers
from harness.tensors import tensor

VOCABULARY, WIDTH, HIDDEN, TOKENS = 67, 32, 48, 9

#: Each configuration takes those of these that it has.
SIZES = {
    "vocab_size": VOCABULARY,
    **dict.fromkeys(["hidden_size", "n_embd", "d_model", "dim", "word_embed_proj_dim"], WIDTH),
    **dict.fromkeys(["intermediate_size", "n_inner", "d_ff", "ffn_dim", "hidden_dim"], HIDDEN),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim", "moe_intermediate_size"], HIDDEN),
    **dict.fromkeys(["num_hidden_layers", "n_layer", "n_layers", "num_layers"], 2),
    **dict.fromkeys(["encoder_layers", "decoder_layers", "num_decoder_layers"], 1),
    **dict.fromkeys(["num_attention_heads", "n_head", "n_heads", "num_heads"], 2),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 2),
    **dict.fromkeys(["num_key_value_heads", "num_experts_per_tok"], 2),
    **dict.fromkeys(["head_dim", "d_kv", "image_size"], 16),
    **dict.fromkeys(["num_experts", "num_local_experts", "patch_size"], 4),
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 1),
    "max_position_embeddings": 512,
    "shared_expert_intermediate_size": HIDDEN,
    "initializer_range": 0.2,
}


def create_config(name, **options):
    kind = transformers.CONFIG_MAPPING[name]
    defaults = kind().to_dict()
    sizes = {key: value for key, value in SIZES.items() if key in defaults}
    for key, value in defaults.items():
        if ("dropout" in key or "pdrop" in key) and isinstance(value, float):
            sizes[key] = 0.0
    return kind(**sizes | options)


def create_causal_model(name, **options):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(create_config(name, **options)).train()


def _create_factory(kind):
    return lambda name, **options: getattr(transformers, kind).from_config(
        create_config(name, **options)
    )


create_masked_model = _create_factory("AutoModelForMaskedLM")
create_seq2seq_model = _create_factory("AutoModelForSeq2SeqLM")
create_speech_model = _create_factory("AutoModelForSpeechSeq2Seq")
create_audio_classifier = _create_factory("AutoModelForAudioClassification")
create_image_classifier = _create_factory("AutoModelForImageClassification")


def create_timm_model(name, **options):
    return timm.create_model(name, num_classes=2, **options)


def create_torchvision_model(name, **options):
    model = getattr(torchvision.models, name)(num_classes=2, **options)
    for parameter in model.parameters():  # A head of zeros would make every gradient zero.
        if not parameter.any():
            torch.nn.init.normal_(parameter, std=0.1)
    return model


def create_text_batch(batch=2, tokens=TOKENS, seed=1):
    """Token ids, and labels of which a few are ignored."""
    generator = torch.Generator().manual_seed(seed)
    ids = tensor(torch.randint(2, VOCABULARY, (batch, tokens), generator=generator))
    return {"input_ids": ids, "labels": ids.masked_fill(ids % 5 == 0, -100)}


def compute_model_loss(model, seed=1):
    """The loss of the batch that `seed` draws."""
    dtype = next(model.parameters()).dtype
    kind, generator = getattr(model, "main_input_name", None), torch.Generator().manual_seed(seed)
    if kind == "input_ids":
        batch = create_text_batch(seed=seed)
        if model.config.is_encoder_decoder:
            batch["decoder_input_ids"] = batch["input_ids"]
        return model(**batch).loss
    if kind == "input_features":
        features = torch.randn(2, 8, 16, generator=generator)
        return model(tensor(features, dtype), labels=create_text_batch(seed=seed)["labels"]).loss
    side = model.config.image_size if kind == "pixel_values" else 32
    x = torch.randn((4, 64) if kind == "input_values" else (4, 3, side, side), generator=generator)
    output = model(tensor(x, dtype))
    return F.cross_entropy(getattr(output, "logits", output), tensor([0, 1, 1, 0]))


def run_step(model, loss=compute_model_loss):
    """The loss, and the gradient of each parameter that has one."""
    model.zero_grad()
    torch.manual_seed(2)
    value = loss(model)
    value.backward()
    gradients = {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}
    return {"loss": value.detach(), **gradients}


def run_steps(model, loss=compute_model_loss):
    """The results of a step on each of several batches, stacked, so that luck averages out.

    A parameter of one or two numbers that sums over every token needs more batches for that.
    """
    is_noisy = any(name.endswith(("A_log", "alpha_p", "sinks")) for name in model.state_dict())
    seeds = range(96 if is_noisy else 8)
    results = [run_step(model, functools.partial(loss, seed=seed)) for seed in seeds]
    return {name: torch.stack([result[name] for result in results]) for name in results[0]}


def _create_case(build, name, label=None, **options):
    return label or name, functools.partial(build, name, **options)


_VIT = {"img_size": 32, "depth": 2, "embed_dim": WIDTH, "num_heads": 2}
_LOOP = {"experts_implementation": "eager"}
_AUDIO = {"num_mel_bins": 8, "max_source_positions": 8, "decoder_start_token_id": 1}

#: How to build each architecture.
ARCHITECTURES = dict(
    [
        # Llama's MLP, with each kind of output layer.
        *[
            _create_case(create_causal_model, name)
            for name in ("llama", "mistral", "qwen2", "qwen3", "olmo2")
        ],
        *[
            _create_case(create_causal_model, name)
            for name in ("gemma", "gemma3_text", "stablelm", "smollm3")
        ],
        _create_case(create_causal_model, "gemma2", final_logit_softcapping=2.0),
        _create_case(create_causal_model, "cohere", logit_scale=0.3),
        _create_case(create_causal_model, "granite", logits_scaling=3.0),
        # Gate and up from one projection.
        *[_create_case(create_causal_model, name) for name in ("phi3", "glm4")],
        # No gate.
        *[
            _create_case(create_causal_model, name)
            for name in ("gpt2", "gpt_neox", "gpt_bigcode", "starcoder2")
        ],
        *[
            _create_case(create_causal_model, name)
            for name in ("phi", "nemotron", "arcee", "biogpt")
        ],
        *[_create_case(create_causal_model, name) for name in ("falcon", "opt", "bloom")],
        _create_case(create_causal_model, "gptj", rotary_dim=8),
        _create_case(create_causal_model, "mamba", state_size=4),
        # Experts, in a loop and in one grouped matmul.
        _create_case(create_causal_model, "mixtral", output_router_logits=True, **_LOOP),
        _create_case(create_causal_model, "qwen2_moe", **_LOOP),
        _create_case(create_causal_model, "gpt_oss", **_LOOP),
        _create_case(create_causal_model, "qwen3_moe", experts_implementation="grouped_mm"),
        # Llama's attribute names, with other mathematics.
        *[_create_case(create_causal_model, name) for name in ("bitnet", "seed_oss", "apertus")],
        _create_case(
            create_causal_model,
            "falcon_h1",
            mlp_multipliers=[0.7, 1.3],
            lm_head_multiplier=0.6,
            mamba_d_ssm=WIDTH,
            mamba_n_heads=2,
            mamba_d_state=4,
            mamba_chunk_size=8,
        ),
        _create_case(
            create_causal_model,
            "gemma3n_text",
            activation_sparsity_pattern=[0.9, 0.0],
            vocab_size_per_layer_input=VOCABULARY,
            hidden_size_per_layer_input=8,
            num_kv_shared_layers=0,
            laurel_rank=4,
        ),
        _create_case(create_causal_model, "llama", "llama-clipped-gelu", hidden_act="gelu_10"),
        # Encoders. BERT's MLP spans two modules.
        *[_create_case(create_masked_model, name) for name in ("bert", "roberta", "distilbert")],
        _create_case(create_masked_model, "electra", embedding_size=WIDTH),
        *[_create_case(create_masked_model, name) for name in ("deberta-v2", "modernbert")],
        _create_case(create_seq2seq_model, "t5"),
        _create_case(create_seq2seq_model, "t5", "t5-gated", feed_forward_proj="gated-gelu"),
        _create_case(create_seq2seq_model, "bart"),
        # Audio.
        _create_case(create_speech_model, "whisper", **_AUDIO),
        _create_case(
            create_audio_classifier,
            "wav2vec2",
            conv_dim=(8, 8),
            conv_stride=(2, 2),
            conv_kernel=(4, 3),
            num_conv_pos_embeddings=4,
            num_conv_pos_embedding_groups=2,
            mask_time_prob=0.0,
            layerdrop=0.0,
        ),
        # Vision.
        *[_create_case(create_image_classifier, name) for name in ("vit", "dinov2")],
        _create_case(create_timm_model, "vit_tiny_patch16_224", **_VIT),
        _create_case(create_timm_model, "vit_base_patch32_clip_quickgelu_224", **_VIT),
        _create_case(create_timm_model, "eva02_tiny_patch14_224", **_VIT),
        _create_case(create_timm_model, "convnext_tiny", depths=(1, 1, 1, 1), dims=(8, 8, 16, 16)),
        *[
            _create_case(create_timm_model, f"test_{name}")
            for name in ("efficientnet", "efficientnet_gn")
        ],
        *[
            _create_case(create_timm_model, f"test_{name}")
            for name in ("resnet", "byobnet", "nfnet")
        ],
        _create_case(create_torchvision_model, "mobilenet_v2", width_mult=0.25),
        _create_case(create_torchvision_model, "mobilenet_v3_small", width_mult=0.25, dropout=0.0),
        _create_case(
            create_torchvision_model,
            "DenseNet",
            growth_rate=4,
            block_config=(2, 2),
            num_init_features=8,
        ),
        _create_case(
            create_torchvision_model,
            "VisionTransformer",
            image_size=32,
            patch_size=8,
            num_layers=2,
            num_heads=2,
            hidden_dim=WIDTH,
            mlp_dim=HIDDEN,
        ),
    ]
)
