"""A tiny config of every family, and seeded weights under the names that its checkpoints use.

`Project(folder, family="phi")` makes a job of one. Each config switches on all that its family can do, at
sizes where that shows in rows of 5 to 60 tokens, except for dropout: DROPOUTS has the keys for that.
"""

import numpy as np

LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "float32",
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 176,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 512,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
}


def _like_llama(model_type, name, **changes):
    return LLAMA | {"model_type": model_type, "architectures": [f"{name}ForCausalLM"]} | changes


_TOKENS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
_GEMMA = {"head_dim": 24, "query_pre_attn_scalar": 10, "sliding_window": 12, "tie_word_embeddings": True}
_GEMMA3 = _like_llama("gemma3_text", "Gemma3", **_GEMMA, sliding_window_pattern=3, rope_local_base_freq=50.0)
_GEMMA3["rope_scaling"] = {"rope_type": "linear", "factor": 4.0}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_VISION |= {"image_size": 28, "patch_size": 14}
_LONG_ROPE = {
    "type": "longrope",
    "short_factor": [1, 1.1, 1.2, 1.3, 1.4, 1.5],
    "long_factor": [1, 2, 3, 5, 8, 13],
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
_GRANITE = {"embedding_multiplier": 3.3, "attention_multiplier": 0.1, "residual_multiplier": 0.6}
_GRANITE["logits_scaling"] = 1.7
_MINISTRAL = _like_llama("ministral3", "Ministral3", head_dim=24, sliding_window=40)
_MINISTRAL["rope_parameters"] = _YARN | {"llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 0.5}
_QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 64}
_QWEN3_5 = _like_llama("qwen3_5_text", "Qwen3_5", head_dim=24, full_attention_interval=2)
_QWEN3_5 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_QWEN3_5 |= {"linear_key_head_dim": 16, "linear_value_head_dim": 24}
_GEMMA4 = _like_llama("gemma4_text", "Gemma4", head_dim=16, global_head_dim=32, sliding_window=12)
_GEMMA4 |= {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
_GEMMA4 |= {"tie_word_embeddings": True, "final_logit_softcapping": 3.0}
_GEMMA4_SMALL = {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 320}
_GEMMA4_SMALL |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
_GEMMA4_LARGE = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}


def _multimodal(model_type, name, vision, **rest):
    names = {"model_type": model_type, "architectures": [f"{name}ForConditionalGeneration"]}
    return {"dtype": "float32", "vision_config": vision} | rest | names


FAMILIES = {
    "llama": LLAMA,
    "llama with biases": LLAMA | {"attention_bias": True, "mlp_bias": True},
    "mistral": _like_llama("mistral", "Mistral", sliding_window=12),
    "qwen2": _like_llama("qwen2", "Qwen2", use_sliding_window=True, sliding_window=12, max_window_layers=2),
    "qwen3": _like_llama("qwen3", "Qwen3", head_dim=24, tie_word_embeddings=True),
    "phi": _like_llama("phi", "Phi", partial_rotary_factor=0.4, layer_norm_eps=1e-3),
    "phi3": _like_llama("phi3", "Phi3", **_TOKENS, sliding_window=40, partial_rotary_factor=0.75)
    | {"original_max_position_embeddings": 32, "rope_scaling": _LONG_ROPE},
    "gemma2": _like_llama(
        "gemma2", "Gemma2", **_GEMMA, attn_logit_softcapping=2.0, final_logit_softcapping=3.0
    ),
    "gemma3": _GEMMA3,
    "gemma3 multimodal": _multimodal("gemma3", "Gemma3", _VISION, text_config=_GEMMA3, mm_tokens_per_image=4),
    "gpt2": {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "dtype": "float32", **_TOKENS}
    | {"vocab_size": 320, "n_embd": 64, "n_layer": 3, "n_head": 4, "n_inner": 176, "n_positions": 512}
    | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "scale_attn_by_inverse_layer_idx": True},
    "smollm3": _like_llama(
        "smollm3", "SmolLM3", **_TOKENS, no_rope_layer_interval=2, tie_word_embeddings=True
    )
    | {"use_sliding_window": True, "sliding_window": 12},
    "granite": _like_llama("granite", "Granite", **_GRANITE, attention_bias=True, mlp_bias=True),
    "granite4": _like_llama("granitemoehybrid", "GraniteMoeHybrid", **_GRANITE, tie_word_embeddings=True)
    | {"layer_types": ["attention"] * 3, "num_local_experts": 0, "shared_intermediate_size": 96}
    | {"position_embedding_type": "rope"},
    "olmo2": _like_llama("olmo2", "Olmo2", **_TOKENS)
    | {"rope_scaling": _YARN | {"truncate": False, "beta_fast": 2.0, "beta_slow": 0.1}},
    "olmo3": _like_llama("olmo3", "Olmo3", **_TOKENS, num_hidden_layers=4, sliding_window=12)
    | {"rope_scaling": _YARN | {"attention_factor": 1.3}},
    "ministral3": _MINISTRAL,
    "mistral3": _multimodal(
        "mistral3", "Mistral3", _VISION | {"head_dim": 8}, text_config=_MINISTRAL, tie_word_embeddings=False
    ),
    "qwen2_5_vl": _multimodal("qwen2_5_vl", "Qwen2_5_VL", _QWEN_VISION, **_TOKENS)
    | {key: value for key, value in LLAMA.items() if key not in ("model_type", "architectures")}
    | {"rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}},
    "qwen3_vl": _multimodal(
        "qwen3_vl",
        "Qwen3VL",
        _QWEN_VISION | {"deepstack_visual_indexes": [0]},
        text_config=LLAMA
        | {"model_type": "qwen3_vl_text", "head_dim": 24, "tie_word_embeddings": True}
        | {"rope_scaling": {"rope_type": "default", "mrope_section": [4, 4, 4], "mrope_interleaved": True}},
        tie_word_embeddings=True,
    ),
    "qwen3_5": _multimodal("qwen3_5", "Qwen3_5", _QWEN_VISION, text_config=_QWEN3_5),
    "qwen3_5 text": _QWEN3_5 | {"tie_word_embeddings": True, "attention_bias": True},
    "gemma4": _multimodal("gemma4", "Gemma4", None, text_config=_GEMMA4 | _GEMMA4_SMALL),
    "gemma4 text": _GEMMA4 | _GEMMA4_SMALL | _GEMMA4_LARGE | {"use_double_wide_mlp": False},
    "gemma4 unified": _multimodal(
        "gemma4_unified",
        "Gemma4Unified",
        None,
        text_config=_GEMMA4 | _GEMMA4_LARGE | {"model_type": "gemma4_unified_text"},
    ),
    "lfm2": _like_llama("lfm2", "Lfm2", full_attn_idxs=[1], block_multiple_of=24, norm_eps=1e-3),
}
# Their layers carry a state along the tokens, or hand keys and inputs to later layers.
STATEFUL = ("qwen3_5 text", "lfm2", "gemma4 text")
_ROUTED = {"num_experts_per_tok": 2, "num_hidden_layers": 2}
_QWEN_ROUTED = _ROUTED | {"num_experts": 6, "moe_intermediate_size": 32}
_ALL_ROUTED = _ROUTED | {"num_local_experts": 5, "intermediate_size": 96}
_QWEN3_5_MOE = (
    _QWEN3_5 | _QWEN_ROUTED | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 176}
)
_GEMMA4_MOE = _GEMMA4 | _GEMMA4_LARGE | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
_GEMMA4_MOE |= {"num_experts": 6, "top_k_experts": 3, "moe_intermediate_size": 32}
MIXTURES = {
    "qwen3_moe": _like_llama("qwen3_moe", "Qwen3Moe", **_QWEN_ROUTED, head_dim=24)
    | {"num_hidden_layers": 3, "mlp_only_layers": [1]},
    "mixtral": _like_llama("mixtral", "Mixtral", **_ALL_ROUTED, sliding_window=12),
    "granitemoe": _like_llama("granitemoe", "GraniteMoe", **_GRANITE, **_ALL_ROUTED),
    "qwen3_5_moe": _multimodal("qwen3_5_moe", "Qwen3_5Moe", _QWEN_VISION, text_config=_QWEN3_5_MOE),
    "gemma4 moe": _multimodal("gemma4", "Gemma4", None, text_config=_GEMMA4_MOE),
    "gpt_oss": _like_llama(
        "gpt_oss", "GptOss", **_ALL_ROUTED, head_dim=24, sliding_window=12, swiglu_limit=1.5
    )
    | {"attention_bias": True, "rope_scaling": _YARN | {"truncate": False}},
}
ROUTERS = {"gemma4 moe": "router.proj", "gpt_oss": "router", "granitemoe": "router"}  # others have "gate"
DROPOUTS = {
    "phi": {"resid_pdrop": 0.1, "embd_pdrop": 0.1, "attention_dropout": 0.1},
    "phi3": {"resid_pdrop": 0.1, "attention_dropout": 0.1},
    "gpt2": {"resid_pdrop": 0.1, "embd_pdrop": 0.1, "attn_pdrop": 0.1},
}

_GPT2_KEYS = {"n_embd": "hidden_size", "n_layer": "num_hidden_layers", "n_head": "num_attention_heads"}
_GPT2_KEYS["n_inner"] = "intermediate_size"


def _sizes(config):
    """The language model's config, under Llama's keys."""
    sizes = {_GPT2_KEYS.get(key, key): value for key, value in config.get("text_config", config).items()}
    sizes.setdefault("head_dim", sizes["hidden_size"] // sizes["num_attention_heads"])
    sizes.setdefault("num_key_value_heads", sizes["num_attention_heads"])
    sizes["intermediate_size"] = sizes.get("intermediate_size") or 4 * sizes["hidden_size"]
    return sizes


def layer_paths(config):
    root = "model.language_model.layers" if "vision_config" in config else "model.layers"
    root = "transformer.h" if config["model_type"] == "gpt2" else root
    return [f"{root}.{layer}" for layer in range(_sizes(config)["num_hidden_layers"])]


def _recurs(sizes, layer):
    if sizes["model_type"] == "lfm2":
        return layer not in sizes["full_attn_idxs"]
    return (layer + 1) % sizes.get("full_attention_interval", 1) != 0


def _hybrid_shapes(sizes, layer, usual):
    width, attention = sizes["hidden_size"], {name: usual[name] for name in usual if "attn" in name}
    if sizes["model_type"] == "lfm2":
        inner = (
            -(-(2 * sizes["intermediate_size"] // 3) // sizes["block_multiple_of"])
            * sizes["block_multiple_of"]
        )
        mlp = {
            "feed_forward.w1": (inner, width),
            "feed_forward.w3": (inner, width),
            "feed_forward.w2": (width, inner),
        }
        attention["self_attn.out_proj"] = attention.pop("self_attn.o_proj")
        return (
            {"conv.in_proj": (3 * width, width), "conv.out_proj": (width, width)}
            if _recurs(sizes, layer)
            else attention
        ) | mlp
    if not _recurs(sizes, layer):
        return usual | {"self_attn.q_proj": (2 * usual["self_attn.q_proj"][0], width)}
    keys, values = (
        sizes[f"linear_num_{kind}_heads"] * sizes[f"linear_{kind}_head_dim"] for kind in ("key", "value")
    )
    outputs = {"qkv": 2 * keys + values, "z": values} | dict.fromkeys("ab", sizes["linear_num_value_heads"])
    shapes = {f"linear_attn.in_proj_{name}": (count, width) for name, count in outputs.items()}
    return (
        shapes
        | {"linear_attn.out_proj": (width, values)}
        | {name: usual[name] for name in usual if "mlp" in name}
    )


def _recurrent_weights(config, layer, random):
    """Some heads remember for hundreds of tokens, and some for a few."""
    sizes, shapes = _sizes(config), linear_shapes(config, layer)
    if sizes["model_type"] == "lfm2":
        return {"conv.conv.weight": random.normal(0, 0.6, (sizes["hidden_size"], 1, 3))}
    return {
        "linear_attn.conv1d.weight": random.normal(0, 0.5, (shapes["linear_attn.in_proj_qkv"][0], 1, 4)),
        "linear_attn.A_log": np.linspace(-5, 0, sizes["linear_num_value_heads"]),
        "linear_attn.dt_bias": random.normal(0, 0.5, sizes["linear_num_value_heads"]),
        "linear_attn.norm.weight": random.uniform(0.5, 1.5, sizes["linear_value_head_dim"]),
    }


def _layer_sizes(config, layer):
    """Gemma 4's layers differ. `lacks` has the modules that this one goes without."""
    sizes = _sizes(config) | {"lacks": ()}
    if "global_head_dim" not in sizes:
        return sizes
    if sizes["layer_types"][layer] == "full_attention":
        sizes["head_dim"] = sizes["global_head_dim"]
        if sizes.get("attention_k_eq_v"):
            sizes |= {"num_key_value_heads": sizes["num_global_key_value_heads"], "lacks": ("v_proj",)}
    if layer >= sizes["num_hidden_layers"] - sizes.get("num_kv_shared_layers", 0):
        sizes["intermediate_size"] *= 1 + sizes["use_double_wide_mlp"]
        sizes["lacks"] = ("k_proj", "v_proj", "k_norm")
    return sizes


def routed_names(config, layer=0):
    """The modules of a layer's router and experts, or None if it is dense."""
    sizes = _sizes(config)
    if not (sizes.get("num_experts") or sizes.get("num_local_experts")) or layer in sizes.get(
        "mlp_only_layers", ()
    ):
        return None
    return {
        "gemma4_text": ("router.proj", "experts"),
        "gpt_oss": ("mlp.router", "mlp.experts"),
        "granitemoe": ("block_sparse_moe.router", "block_sparse_moe.experts"),
    }.get(sizes["model_type"], ("mlp.gate", "mlp.experts"))


def stack_shapes(config):
    """Each stack of a layer's experts, with its experts, outputs and inputs."""
    sizes = _sizes(config)
    count, width = sizes.get("num_experts") or sizes["num_local_experts"], sizes["hidden_size"]
    inner = sizes.get("moe_intermediate_size", sizes["intermediate_size"])
    return {"gate_up_proj": (count, 2 * inner, width), "down_proj": (count, width, inner)}


def _routed_weights(config, layer, random):
    """In the layout of the released checkpoints."""
    family, (router, experts) = _sizes(config)["model_type"], routed_names(config, layer)
    gate_up, down = (random.normal(0, shape[2] ** -0.5, shape) for shape in stack_shapes(config).values())
    count, width, _ = down.shape
    chooser = random.normal(0, 2 * width**-0.5, (count, width))
    if family in ("qwen3_moe", "mixtral"):
        block, names = (
            ("block_sparse_moe", ("w1", "w3", "w2"))
            if family == "mixtral"
            else ("mlp", ("gate_proj", "up_proj", "down_proj"))
        )
        stacks = zip(names, (*np.split(gate_up, 2, axis=1), down), strict=True)
        each = {
            f"{block}.experts.{e}.{name}.weight": stack[e] for name, stack in stacks for e in range(count)
        }
        return each | {f"{block}.gate.weight": chooser}
    if family == "granitemoe":
        stored = {"router.layer": chooser, "input_linear": gate_up, "output_linear": down}
        return {f"block_sparse_moe.{name}.weight": values for name, values in stored.items()}
    weights = {f"{router}.weight": chooser}
    for name, stack in ((f"{experts}.gate_up_proj", gate_up), (f"{experts}.down_proj", down)):
        weights[name] = stack.swapaxes(1, 2) if family == "gpt_oss" else stack
        if family == "gpt_oss":
            weights[f"{name}_bias"] = random.normal(0, 0.2, stack.shape[:2])
    if family == "gpt_oss":
        sinks = random.normal(0, 1, config["num_attention_heads"])
        weights |= {f"{router}.bias": random.normal(0, 0.2, count), "self_attn.sinks": sinks}
    if family == "gemma4_text":
        weights["router.scale"] = random.uniform(4, 12, width)
        weights["router.per_expert_scale"] = random.uniform(0.5, 1.5, count)
        for name in (
            "post_feedforward_layernorm_1",
            "pre_feedforward_layernorm_2",
            "post_feedforward_layernorm_2",
        ):
            weights[f"{name}.weight"] = random.uniform(0.5, 1.5, width)
    return weights


def linear_shapes(config, layer=0):
    """Each linear module of a layer, with its outputs and inputs. Routers and experts are none."""
    sizes = _layer_sizes(config, layer)
    width, inner = sizes["hidden_size"], sizes.get("shared_intermediate_size", sizes["intermediate_size"])
    queries, keys = (sizes[f"num_{kind}_heads"] * sizes["head_dim"] for kind in ("attention", "key_value"))
    qkv = {
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
    }
    fused, output, up, down = (queries + 2 * keys, width), (width, queries), (inner, width), (width, inner)
    usual = qkv | {"self_attn.o_proj": output, "mlp.gate_proj": up, "mlp.up_proj": up, "mlp.down_proj": down}
    usual = {name: shape for name, shape in usual.items() if not name.endswith(sizes["lacks"])}
    if own := sizes.get("hidden_size_per_layer_input"):
        usual |= {"per_layer_input_gate": (own, width), "per_layer_projection": (width, own)}
    if sizes["model_type"] == "qwen3_5_moe_text":
        usual = {name.replace("mlp.", "mlp.shared_expert."): shape for name, shape in usual.items()}
        usual["mlp.shared_expert_gate"] = (1, width)
    elif routed_names(config, layer) and sizes["model_type"] != "gemma4_text":
        usual = {name: shape for name, shape in usual.items() if "mlp" not in name}
    if sizes["model_type"].startswith(("lfm2", "qwen3_5")):
        return _hybrid_shapes(sizes, layer, usual)
    return {
        "gpt2": {"attn.c_attn": fused, "attn.c_proj": output, "mlp.c_fc": up, "mlp.c_proj": down},
        "phi": qkv | {"self_attn.dense": output, "mlp.fc1": up, "mlp.fc2": down},
        "phi3": {"self_attn.qkv_proj": fused, "self_attn.o_proj": output}
        | {"mlp.gate_up_proj": (2 * inner, width), "mlp.down_proj": down},
        "granitemoehybrid": qkv
        | {"self_attn.o_proj": output}
        | {"shared_mlp.input_linear": (2 * inner, width), "shared_mlp.output_linear": down},
    }.get(config["model_type"], usual)


def _norm_widths(sizes, layer):
    """Each norm of a layer, with its weight's length."""
    family, names = sizes["model_type"], ["input_layernorm", "post_attention_layernorm"]
    names = {"gpt2": ["ln_1", "ln_2"], "phi": names[:1], "lfm2": ["operator_norm", "ffn_norm"]}.get(
        family, names
    )
    if family.startswith("gemma"):
        names += ["pre_feedforward_layernorm", "post_feedforward_layernorm"]
    if family.startswith("olmo"):
        queries, keys = (
            sizes[f"num_{kind}_heads"] * sizes["head_dim"] for kind in ("attention", "key_value")
        )
        branches = dict.fromkeys([names[1], "post_feedforward_layernorm"], sizes["hidden_size"])
        return branches | {"self_attn.q_norm": queries, "self_attn.k_norm": keys}
    heads = (
        ["self_attn.q_norm", "self_attn.k_norm"] if family.startswith(("qwen3", "gemma3", "gemma4")) else []
    )
    heads = [name for name in heads if not name.endswith(sizes["lacks"])]
    names += ["post_per_layer_input_norm"] * bool(sizes.get("hidden_size_per_layer_input"))
    heads = ["self_attn.q_layernorm", "self_attn.k_layernorm"] if family == "lfm2" else heads
    heads = [] if _recurs(sizes, layer) else heads
    return dict.fromkeys(names, sizes["hidden_size"]) | dict.fromkeys(heads, sizes["head_dim"])


def _has_bias(sizes, module):
    family = sizes["model_type"]
    if family in ("gpt2", "phi") or not module.endswith("_proj") or ".linear_attn." in module:
        return family in ("gpt2", "phi")
    if family.startswith("qwen2"):
        return module.endswith(("q_proj", "k_proj", "v_proj"))
    return sizes.get("mlp_bias" if ".mlp." in module else "attention_bias", False)


def _stored_name(config, name):
    """The hub's GPT-2 has no `transformer.`, and most multimodal models keep an older nesting."""
    if config["model_type"] == "gpt2":
        return name.removeprefix("transformer.")
    if config["model_type"] in ("gemma3", "mistral3"):
        name = name.replace("lm_head", "language_model.lm_head")
        return name.replace("model.language_model.", "language_model.model.")
    return name.replace(".language_model.", ".") if config["model_type"] == "qwen2_5_vl" else name


def make_weights(config, seed=0):
    random, sizes, weights = np.random.default_rng(seed), _sizes(config), {}
    family, width, layers = sizes["model_type"], sizes["hidden_size"], layer_paths(config)

    def matrix(outputs, inputs):
        return random.normal(0, inputs**-0.5, (outputs, inputs)).astype(np.float32)

    def norm(length):
        return random.uniform(0.5, 1.5, length).astype(np.float32) - family.startswith(
            ("gemma2", "gemma3", "qwen3_5")
        )

    def add(module, values, transposed=False):
        weights[f"{module}.weight"] = np.ascontiguousarray(values.T) if transposed else values
        if _has_bias(sizes, module):
            weights[f"{module}.bias"] = random.normal(0, 0.2, len(values)).astype(np.float32)

    root = layers[0].rsplit(".", 2)[0]
    weights[f"{root}.{'wte' if family == 'gpt2' else 'embed_tokens'}.weight"] = matrix(
        sizes["vocab_size"], width
    )
    if family == "gpt2":
        weights[f"{root}.wpe.weight"] = matrix(sizes["n_positions"], width)
    add(
        root + {"gpt2": ".ln_f", "phi": ".final_layernorm", "lfm2": ".embedding_norm"}.get(family, ".norm"),
        norm(width),
    )
    for number, layer in enumerate(layers):
        for name, length in _norm_widths(_layer_sizes(config, number), number).items():
            add(f"{layer}.{name}", norm(length))
        for name, shape in linear_shapes(config, number).items():
            add(f"{layer}.{name}", matrix(*shape), transposed=family == "gpt2")
        if family.startswith("gemma4"):
            weights[f"{layer}.layer_scalar"] = norm(1)
            q_norm = weights[f"{layer}.self_attn.q_norm.weight"]
            q_norm *= len(q_norm) ** -0.5  # its scores have no other scale
        if _recurs(sizes, number):
            for name, values in _recurrent_weights(config, number, random).items():
                weights[f"{layer}.{name}"] = values.astype(np.float32)
        if routed_names(config, number):
            for name, values in _routed_weights(config, number, random).items():
                weights[f"{layer}.{name}"] = np.ascontiguousarray(values, np.float32)
    if own := sizes.get("hidden_size_per_layer_input"):
        add(f"{root}.embed_tokens_per_layer", matrix(sizes["vocab_size"], own * len(layers)))
        add(f"{root}.per_layer_model_projection", matrix(own * len(layers), width))
        add(f"{root}.per_layer_projection_norm", norm(own))
    if not sizes.get("tie_word_embeddings", True):
        add("lm_head", matrix(sizes["vocab_size"], width))
    return {_stored_name(config, name): values for name, values in weights.items()}
