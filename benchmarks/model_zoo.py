"""The models of `models.py`: real proportions, random weights, no download."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import peft
import torch
import torchvision
import transformers
from torch import Tensor, nn
from transformers.models.dac import modeling_dac

#: A GPU's batches of tokens and of images are this many times a CPU's.
_GPU_BATCH = 32, 4


class Workload(NamedTuple):
    #: Takes whether to be quick, which a transformer is by having two layers.
    build: Callable[[bool], nn.Module]
    #: Sequences and tokens, or a batch of images or sounds.
    shape: tuple[int, ...]
    #: The end of the class name of the blocks that a user would checkpoint.
    block: str
    #: The most peak memory that a converted training step should need, as a share of stock's.
    target: float | None = None
    #: Whether it is a language model with its head and loss.
    has_head: bool = False
    #: Whether it has float32 weights and runs under bfloat16 autocast, as in `Trainer(bf16=True)`.
    autocast: bool = False
    #: Whether it is too large for a CPU, and so has a GPU's batch already.
    gpu_only: bool = False
    #: Whether every rival trains with transformers' gradient checkpointing.
    checkpointed: bool = False
    #: Whether the weights stay in `--dtype` under autocast, as TRL loads them.
    half_weights: bool = False

    @property
    def is_text(self) -> bool:
        return len(self.shape) == 2

    def batch_shape(self, quick: bool, device: str) -> tuple[int, ...]:
        if quick:
            return (1, 512) if self.is_text else (8, *self.shape[1:])
        factor = 1 if device == "cpu" or self.gpu_only else _GPU_BATCH[not self.is_text]
        return (self.shape[0] * factor, *self.shape[1:])

    def batch(
        self, quick: bool, dtype: torch.dtype, device: str, rows: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """Inputs and labels, with this many sequences, images or sounds if `rows` is given."""
        usual, *sample = self.batch_shape(quick, device)
        shape = rows or usual, *sample
        labels = torch.randint(1000, shape if self.is_text else shape[:1], device=device)
        return labels if self.is_text else torch.randn(shape, dtype=dtype, device=device), labels


def _build_decoder(kind: str, head: bool, layers: int, quick: bool, **shape: Any) -> nn.Module:
    config = transformers.AutoConfig.for_model(
        kind, num_hidden_layers=2 if quick else layers, **shape
    )
    return (transformers.AutoModelForCausalLM if head else transformers.AutoModel).from_config(
        config
    )


#: Llama 3's proportions, at an eighth of the 8B model's width.
_NARROW = {
    "vocab_size": 1000,
    "hidden_size": 512,
    "intermediate_size": 1792,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
}
_llama = partial(_build_decoder, "llama", False, 16, **_NARROW)
_mixtral = partial(_build_decoder, "mixtral", False, 8, **_NARROW, num_local_experts=4)
# Qwen3-30B-A3B's proportions, with fewer experts to choose among.
_qwen3_moe = partial(
    _build_decoder,
    *("qwen3_moe", False, 8),
    **_NARROW | {"num_attention_heads": 16},
    moe_intermediate_size=192,
    num_experts=16,
    num_experts_per_tok=8,
)
# With attention dropout a CPU stores every attention matrix, which a GPU does not.
_gpt2 = partial(_build_decoder, "gpt2", True, 12, attn_pdrop=0.0)
_smollm2 = partial(
    _build_decoder,
    *("llama", True, 30),
    vocab_size=49152,
    hidden_size=576,
    intermediate_size=1536,
    num_attention_heads=9,
    num_key_value_heads=3,
    tie_word_embeddings=True,
)
_llama_1b = partial(
    _build_decoder,
    *("llama", True, 16),
    vocab_size=128256,
    hidden_size=2048,
    intermediate_size=8192,
    num_key_value_heads=8,
    tie_word_embeddings=True,
)
_llama_8b = partial(
    _build_decoder,
    "llama",
    True,
    32,
    vocab_size=128256,
    intermediate_size=14336,
    num_key_value_heads=8,
)


def _build_lora(
    dropout: float, quick: bool, build: Callable[[bool], nn.Module] = _llama
) -> nn.Module:
    config = peft.LoraConfig(r=16, target_modules="all-linear", lora_dropout=dropout)
    return peft.get_peft_model(build(quick), config)


def _build_vit_s(quick: bool) -> nn.Module:
    model = torchvision.models.VisionTransformer(224, 16, 2 if quick else 12, 6, 384, 1536)
    nn.init.normal_(model.heads.head.weight, std=0.02)  # It starts at zero.
    return model


def _build_dac_encoder(quick: bool) -> nn.Module:
    """The published codec's, with its mean over time taken for logits."""
    config = transformers.DacConfig()
    return nn.Sequential(modeling_dac.DacEncoder(config), nn.AdaptiveAvgPool1d(1), nn.Flatten())


def _make_vision_workload(name: str, block: str, target: float) -> Workload:
    return Workload(lambda _: torchvision.models.get_model(name), _IMAGES, block, target)


_TOKENS, _IMAGES, _LAYER = (2, 512), (32, 3, 224, 224), "DecoderLayer"
_fine_tuning = partial(Workload, shape=(4, 2048), block=_LAYER, has_head=True, gpu_only=True)
_lora_1b = partial(_build_lora, 0.0, build=_llama_1b)

WORKLOADS = {
    "llama-blocks": Workload(_llama, _TOKENS, _LAYER, 0.50),
    "llama-lora": Workload(partial(_build_lora, 0.0), _TOKENS, _LAYER, 0.40),
    "llama-lora-dropout": Workload(partial(_build_lora, 0.05), _TOKENS, _LAYER, 0.45),
    "llama-autocast": Workload(_llama, _TOKENS, _LAYER, 0.53, autocast=True),
    "llama-lora-autocast": Workload(
        partial(_build_lora, 0.0), _TOKENS, _LAYER, 0.50, autocast=True
    ),
    "qwen3-moe-blocks": Workload(_qwen3_moe, _TOKENS, _LAYER, 0.65),
    "mixtral-blocks": Workload(_mixtral, _TOKENS, _LAYER, 0.65),
    "vit-s": Workload(_build_vit_s, _IMAGES, "EncoderBlock", 0.66),
    "convnext-t": _make_vision_workload("convnext_tiny", "CNBlock", 0.55),
    "efficientnet-b0": _make_vision_workload("efficientnet_b0", "MBConv", 0.35),
    "mobilenet-v2": _make_vision_workload("mobilenet_v2", "InvertedResidual", 0.36),
    "densenet-121": _make_vision_workload("densenet121", "DenseBlock", 0.55),
    "resnet-50": _make_vision_workload("resnet50", "Bottleneck", 0.70),
    "apertus-blocks": Workload(
        partial(_build_decoder, "apertus", False, 8, **_NARROW), _TOKENS, _LAYER
    ),
    "dac-encoder": Workload(_build_dac_encoder, (1, 1, 32768), "DacEncoderBlock"),
    "gpt2": Workload(_gpt2, (1, 1024), "GPT2Block", has_head=True),
    "smollm2-135m": Workload(_smollm2, (1, 1024), _LAYER, has_head=True),
    "llama-1b": _fine_tuning(_llama_1b),
    "llama-1b-checkpointed": _fine_tuning(_llama_1b, checkpointed=True),
    "llama-1b-lora": _fine_tuning(_lora_1b, autocast=True, half_weights=True),
    "llama-1b-lora-checkpointed": _fine_tuning(
        _lora_1b, autocast=True, half_weights=True, checkpointed=True
    ),
    "llama-8b": Workload(_llama_8b, (1, 4096), _LAYER, has_head=True, gpu_only=True),
}
