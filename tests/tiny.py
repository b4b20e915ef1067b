"""Tiny random models of each architecture, and sessions to run them in."""

import copy
import random

import torch
import transformers as hf

from kvtui.job import Job
from kvtui.model.loading.random_models import byte_tokenizer
from kvtui.session.session import Session

VOCABULARY = 320
BASE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32768,
    "initializer_range": 0.15,  # large enough that the context decides the answer
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}
GRANITE = BASE | {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 128}
GRANITE |= {"attention_multiplier": 1 / 8, "logits_scaling": 4, "residual_multiplier": 0.5}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_chunk_size": 32}
QWEN35 = BASE | {
    "head_dim": 64,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
GEMMA3 = BASE | {
    "head_dim": 32,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 24,
    "query_pre_attn_scalar": 20,
    "tie_word_embeddings": False,
}
SIGLIP = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 32,
}
QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}
PIXTRAL = SIGLIP | {"model_type": "pixtral", "head_dim": 16, "patch_size": 16}
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 24}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
# Each RoPE changes within the few hundred tokens that a test reads.
SCALED = {"rope_theta": 1e4, "original_max_position_embeddings": 256}
LLAMA3 = SCALED | {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = SCALED | {"rope_type": "yarn", "factor": 128.0, "beta_fast": 32.0, "beta_slow": 1.0}
MINISTRAL3 = BASE | {"head_dim": 32, "rope_parameters": YARN | {"llama_4_scaling_beta": 0.1}}
LONGROPE = SCALED | {"rope_type": "longrope", "partial_rotary_factor": 0.75}
LONGROPE |= {"short_factor": [1.0] * 12, "long_factor": [1.5**pair for pair in range(12)]}
GEMMA4 = BASE | ALTERNATING | {"head_dim": 32, "pad_token_id": 2, "final_logit_softcapping": 30.0}
GEMMA4 |= {"vocab_size_per_layer_input": VOCABULARY, "tie_word_embeddings": False}
# The small ones share K and V among layers, and have embeddings for each. The large ones use their keys as values.
GEMMA4_SMALL = {"num_hidden_layers": 4, "layer_types": GEMMA3["layer_types"], "num_kv_shared_layers": 2}
GEMMA4_LARGE = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "use_bidirectional_attention": "vision"}
GEMMA4_LARGE |= {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}
GEMMA4_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "position_embedding_size": 16}
GEMMA4_AUDIO = {"hidden_size": 32, "num_hidden_layers": 1, "subsampling_conv_channels": [8, 4], "output_proj_dims": 32}
TIED = {"tie_word_embeddings": True, "initializer_range": 0.08}  # or a token's own embedding would decide its logits

SUPPORTED = {
    "granite": lambda: hf.GraniteMoeHybridConfig(
        **GRANITE, layer_types=["attention"] * 2, position_embedding_type="rope"
    ),
    "granite-h": lambda: hf.GraniteMoeHybridConfig(
        **GRANITE, **MAMBA, layer_types=["mamba", "attention"], position_embedding_type="nope"
    ),
    "llama": lambda: hf.LlamaConfig(**BASE),
    "smollm2": lambda: hf.LlamaConfig(
        **BASE | {"hidden_size": 192, "num_attention_heads": 3, "num_key_value_heads": 1}, tie_word_embeddings=True
    ),
    "qwen3": lambda: hf.Qwen3Config(**BASE, head_dim=64),
    "qwen3.5": lambda: hf.Qwen3_5TextConfig(**QWEN35),
    "qwen3.5-vision": lambda: hf.Qwen3_5Config(text_config=QWEN35, vision_config=QWEN_VISION),
    "gemma3": lambda: hf.Gemma3TextConfig(**GEMMA3),
    "gemma3-vision": lambda: hf.Gemma3Config(
        text_config=GEMMA3, vision_config=SIGLIP, mm_tokens_per_image=4, tie_word_embeddings=False
    ),
    "granite3.3": lambda: hf.GraniteConfig(
        **BASE, attention_multiplier=1 / 8, logits_scaling=4.0, residual_multiplier=0.5, embedding_multiplier=2.0
    ),
    "llama3.2": lambda: hf.LlamaConfig(**BASE, rope_parameters=dict(LLAMA3), tie_word_embeddings=True),
    "smollm3": lambda: hf.SmolLM3Config(**BASE, no_rope_layer_interval=2),
    "mistral": lambda: hf.MistralConfig(**BASE, head_dim=64, sliding_window=None),
    "ministral": lambda: hf.MinistralConfig(**BASE, **ALTERNATING, head_dim=32),
    "ministral3": lambda: hf.Ministral3Config(**copy.deepcopy(MINISTRAL3)),
    "ministral3-vision": lambda: hf.Mistral3Config(
        text_config=copy.deepcopy(MINISTRAL3) | {"model_type": "ministral3"},
        vision_config=dict(PIXTRAL),
        tie_word_embeddings=False,
    ),
    "phi4": lambda: hf.Phi3Config(
        **BASE, rope_parameters=dict(LONGROPE), original_max_position_embeddings=256, sliding_window=65536
    ),
    "qwen2.5": lambda: hf.Qwen2Config(**BASE),
    "qwen3-moe": lambda: hf.Qwen3MoeConfig(**BASE, **EXPERTS, head_dim=32, norm_topk_prob=True),
    "qwen3.5-moe": lambda: hf.Qwen3_5MoeTextConfig(**QWEN35, **EXPERTS, shared_expert_intermediate_size=64),
    "gpt-oss": lambda: hf.GptOssConfig(
        **BASE,
        **ALTERNATING,
        head_dim=32,
        num_local_experts=4,
        num_experts_per_tok=2,
        rope_parameters=YARN | {"truncate": False},
    ),
}
WIDE_HEADS = {
    "gemma4": lambda: hf.Gemma4TextConfig(**GEMMA4 | GEMMA4_SMALL, hidden_size_per_layer_input=32),
    "gemma4-vision": lambda: hf.Gemma4Config(
        text_config=GEMMA4 | GEMMA4_LARGE | {"hidden_size_per_layer_input": 0},
        vision_config=GEMMA4_VISION,
        tie_word_embeddings=False,
    ),
    "gemma4-e2b-vision": lambda: hf.Gemma4Config(
        text_config=GEMMA4 | GEMMA4_SMALL | {"hidden_size_per_layer_input": 32, "num_key_value_heads": 1} | TIED,
        vision_config=GEMMA4_VISION | {"use_clipped_linears": True},
        audio_config=GEMMA4_AUDIO,
    ),
    "gemma4-12b-vision": lambda: hf.Gemma4UnifiedConfig(
        text_config=GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1} | TIED,
        vision_config={"patch_size": 4, "mm_embed_dim": 32, "mm_posemb_size": 16, "output_proj_dims": 32},
        audio_config={"audio_embed_dim": 32},
    ),
}
OTHERS = {
    "granite-moe": lambda: hf.GraniteMoeHybridConfig(
        **GRANITE | {"num_local_experts": 4, "num_experts_per_tok": 2},
        layer_types=["attention"] * 2,
        position_embedding_type="rope",
    ),
    "experts": lambda: hf.Qwen3MoeConfig(
        **BASE, head_dim=32, num_experts=2, num_experts_per_tok=2, moe_intermediate_size=64
    ),
    "short": lambda: hf.LlamaConfig(**BASE | {"max_position_embeddings": 512}),
    "soft-capping": lambda: hf.Gemma2Config(**BASE, head_dim=32),
    "all-sliding": lambda: hf.MistralConfig(**BASE, sliding_window=16),
    "chunked": lambda: hf.Llama4TextConfig(**BASE, head_dim=32, intermediate_size_mlp=64, num_local_experts=2),
}


class TinyModels(dict):
    """Name -> the folder that it is saved in, made on first use."""

    def __init__(self, root):
        self.root = root

    def __missing__(self, name):
        torch.manual_seed(0)
        maker = hf.AutoModelForImageTextToText if name.endswith("vision") else hf.AutoModelForCausalLM
        model = maker.from_config((SUPPORTED | WIDE_HEADS | OTHERS)[name]())
        for key, weight in model.state_dict().items():  # as they start, a model that ignored them would pass
            if key.endswith(("_proj.bias", "_proj_bias")):
                weight.data.normal_(std=0.3)
            elif key.endswith(".sinks"):
                weight.data.normal_(mean=6.0)
            elif name == "gpt-oss" and key.endswith("q_proj.weight"):  # or YaRN's scores would leave the sinks nothing
                weight.data *= 0.2
            elif key.endswith(".layer_scalar"):
                weight.data.uniform_(0.5, 1.5)
            elif name.startswith("gemma4") and key.endswith("q_norm.weight"):  # its scores are not scaled otherwise
                weight.data.fill_(0.1)
        model.save_pretrained(self.root / name)
        byte_tokenizer(VOCABULARY).save_pretrained(self.root / name)
        self[name] = self.root / name
        return self[name]


def prose(length, seed=0):
    draw = random.Random(seed)
    words = ["".join(draw.choices("abcdefghijklmnopqrstuvwxyz", k=draw.randint(2, 7))) for _ in range(200)]
    lines = (" ".join(draw.choices(words, k=10)) for _ in range(length // 30 + 1))
    return "\n".join(lines)[: length - 1] + "\n"


class Driven:
    """A session, with the events it has sent."""

    def __init__(self, settings, between_tokens=lambda: None, **options):
        self.events = []
        self.job = Job(self.events.append)
        self.session = Session(between_tokens)
        self.session.open(settings, self.job, **options)

    @property
    def text_start(self):
        return self.session.cache.text.files[0].start

    def of(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    def answer(self, prompt, new=True):
        """Its tokens."""
        if new:
            self.session.conversation.reset()
        self.session.ask(prompt, self.job, to_the_limit=True)
        return self.session.conversation.last.tokens

    def ids(self, prompt):
        """The context's, and those of a first turn."""
        cache = self.session.cache
        return cache.text.ids.tolist() + cache.template.turn(prompt, first=True, thinking=False)


def stock(folder, **options):
    is_mistral3 = hf.AutoConfig.from_pretrained(folder).model_type == "mistral3"
    maker = hf.AutoModelForImageTextToText if is_mistral3 else hf.AutoModelForCausalLM
    return maker.from_pretrained(folder, dtype=torch.float32, **options)


def stock_choices(folder, ids, answer, **options):
    """The likeliest token at each place of an answer, from one pass. They equal it only if it is the greedy one."""
    tokens = torch.tensor([ids + answer[:-1]])
    return stock(folder, **options)(tokens, use_cache=False, logits_to_keep=len(answer)).logits[0].argmax(-1).tolist()


def stock_greedy(folder, ids, count, **options):
    """With no cache at all: every token comes from one pass over all the tokens before it."""
    model, tokens = stock(folder, **options), []
    for _ in range(count):
        tokens.append(
            int(model(torch.tensor([ids + tokens]), use_cache=False, logits_to_keep=1).logits[0, -1].argmax())
        )
    return tokens
