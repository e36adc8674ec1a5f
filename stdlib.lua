-- The recipe vocabulary and its schema, as data. compiler/recipe/ checks recipes against it.

---@class SchemaField
---@field kind string a checker in recipe/values.lua, or "table", "list" or "choice"
---@field about? string one line for the reference
---@field default? any a table with a `kind` stands for that constructor, called with nothing
---@field required? boolean
---@field min? number with `max`, inclusive limits on a number or on a list's length
---@field max? number
---@field above? number with `below`, exclusive limits
---@field below? number
---@field words? string[] strings that are taken as they are
---@field constructors? string[]
---@field shorthand? string the constructor that a lone string is passed to
---@field fields? table<string, SchemaField> of a table
---@field item? SchemaField of a list
---@field count? SchemaField a number that a list takes in place of its items
---@field single? boolean a lone string is a list of one
---@field named_by? string the key by which a list's items are addressed
---@field noun? string what messages call such an item
---@field minutes? boolean a span may be in minutes
---@field excludes? string a sibling key that cannot be given with this one, and that deriving replaces

---@class Constructor
---@field about string
---@field learning_rate? number a loss's default
---@field pairs? { trains_prompt: boolean, overlong: string?, unpaired: boolean? } if a loss takes pairs
---@field prompts? boolean a loss takes prompts alone
---@field positional? string the field that takes the values written without a key
---@field fields table<string, SchemaField>

local MAX_COUNT = (1 << 31) - 1
local MAX_TOKENS = 1 << 24
local MAX_RANKS = 4096
local MAX_LABELS = 1 << 16

---@param about string
---@return SchemaField
local function seed(about)
  return { kind = "integer", default = 0, min = 0, max = 1 << 53, about = about }
end

---@param about string
---@param fields? table<string, SchemaField>
---@return Constructor
local function schedule(about, fields)
  fields = fields or {}
  fields.warmup = { kind = "span", default = 0, min = 0, about = "how long the rate takes to reach its peak" }
  return { about = about, fields = fields }
end

---@param about string
---@return SchemaField
local function ranks(about)
  return { kind = "integer", default = 1, min = 1, max = MAX_RANKS, about = about }
end

---@param meaning string
---@return SchemaField
local function column(meaning)
  return { kind = "text", about = "the column that holds " .. meaning }
end

---@type table<string, Constructor>
local constructors = {}

constructors.recipe = {
  about = "a whole job; a recipe file returns one",
  fields = {
    model = {
      kind = "choice", required = true, constructors = { "model" }, shorthand = "model",
      about = "the base model",
    },
    quant = {
      kind = "choice", default = { kind = "nf4" }, constructors = { "nf4", "fp4", "int8" },
      words = { "none" },
      about = "how the base model's linear weights are stored, unless its checkpoint is quantized already",
    },
    precision = {
      kind = "word", default = "auto", words = { "auto", "bf16", "fp16", "fp32", "fp8" },
      about = "the compute type; auto is bf16 on a GPU, fp16 on one before Ampere, and fp32 on a CPU; "
        .. "fp8 is bf16 with the frozen weights' matmuls in FP8",
    },
    adapters = {
      kind = "list", default = { { kind = "lora" } }, min = 1, max = 64, named_by = "name", noun = "adapter",
      item = { kind = "choice", constructors = { "lora" } },
      about = "the adapters on the base model",
    },
    loss = {
      kind = "choice", default = { kind = "sft" },
      constructors = { "sft", "orpo", "dpo", "simpo", "kto", "reward_model", "classify", "distill", "grpo" },
      about = "what training minimises",
    },
    data = {
      kind = "choice", required = true, constructors = { "dataset", "mix", "synthetic" },
      shorthand = "dataset", about = "the examples",
    },
    train = {
      kind = "table", default = {}, about = "the optimizer's steps",
      fields = {
        global_batch = {
          kind = "integer", default = 8, min = 1, max = 1 << 20,
          about = "examples in one optimizer step, over all devices",
        },
        epochs = {
          kind = "number", default = 1, above = 0, max = 1000000, excludes = "steps",
          about = "passes over the data; may be fractional",
        },
        steps = {
          kind = "integer", min = 1, max = MAX_COUNT, excludes = "epochs",
          about = "optimizer steps, in place of epochs",
        },
        optimizer = {
          kind = "choice", default = { kind = "adamw" }, constructors = { "adamw" },
          about = "the update rule",
        },
        schedule = {
          kind = "choice", default = { kind = "linear" },
          constructors = { "linear", "cosine", "wsd", "constant" },
          about = "how the learning rate changes",
        },
        clip = { kind = "number", default = 1, min = 0, about = "the largest gradient norm; 0 is no limit" },
        seed = seed "seeds new adapters, dropout and each epoch's order",
        eval_every = { kind = "span", default = "epoch", min = 1, about = "the time between evaluations" },
        save_every = {
          kind = "span", default = "15min", min = 1, minutes = true,
          about = "the time between checkpoints",
        },
        keep = { kind = "integer", default = 2, min = 1, max = MAX_COUNT, about = "checkpoints kept" },
        best = {
          kind = "text",
          about = 'an evaluation metric, such as "eval_loss", whose best step is the result',
        },
        patience = {
          kind = "integer", min = 1, max = MAX_COUNT,
          about = "the run finishes after so many evaluations without a gain in `best`",
        },
      },
    },
    hardware = {
      kind = "choice", default = "local", constructors = { "gpus", "cpu" }, words = { "local" },
      about = "what the plan is for; local is this machine, with all its GPUs of one kind",
    },
    parallel = {
      kind = "table", default = "auto", words = { "auto" },
      about = "the layout, whose product is the number of devices; auto is the fastest that fits",
      fields = {
        data = ranks "copies of the model, each with its share of a step's examples",
        shard = ranks "like data, but each keeps only a slice of the layers' weights",
        context = ranks "ranks that divide each example's tokens",
        expert = ranks "like data, but each keeps only some of a mixture's experts, and runs them for all",
        pipeline = ranks "stages, each with some of the layers",
      },
    },
    execution = {
      kind = "table", default = {}, about = "pins for what the compiler would choose",
      fields = {
        micro_batch_tokens = {
          kind = "integer", min = 2, max = MAX_TOKENS,
          about = "the most tokens in one forward pass",
        },
        recompute = {
          kind = "word", words = { "none", "all" },
          about = "which layers run again in the backward pass, to save memory",
        },
        offload = {
          kind = "boolean",
          about = "whether saved activations wait in host memory: all that are not recomputed, or none",
        },
        stream_weights = {
          kind = "boolean",
          about = "whether the layers' weights stay in host memory: all of them, or none",
        },
        stream_experts = {
          kind = "boolean",
          about = "the same for a mixture's layers with routed experts, whatever stream_weights says",
        },
        host_optimizer = { kind = "boolean", about = "whether AdamW's moments stay in host memory" },
        host_embeddings = { kind = "boolean", about = "whether untied embeddings stay in host memory" },
        decode_ahead = {
          kind = "boolean",
          about = "whether weights are dequantized beside other work, on a stream of their own",
        },
        keep_dequantized = {
          kind = "boolean",
          about = "whether the layers' weights are dequantized once, on loading, at a cost in memory",
        },
        fuse_dequantizing = {
          kind = "boolean", about = "whether the layers' matmuls read 4-bit weights as they are stored",
        },
        halve_weights = {
          kind = "boolean", about = "whether the largest matmuls dequantize half of their weights at a time",
        },
        head_rows = { kind = "integer", min = 1, max = MAX_TOKENS, about = "the most logit rows at once" },
        mlp_rows = { kind = "integer", min = 1, max = MAX_TOKENS, about = "the most rows in an MLP at once" },
        places = { kind = "integer", min = 1, max = 1024, about = "the most answers sampled at once" },
        share_prefixes = {
          kind = "boolean",
          about = "whether tokens that a step's examples begin with alike are computed once",
        },
        fuse = { kind = "boolean", default = true, about = "whether neighbouring ops are merged" },
      },
    },
    output = { kind = "path", about = "the folder for results; out/<recipe name> unless given" },
  },
}

constructors.model = {
  about = "a Hugging Face model",
  positional = "source",
  fields = {
    source = { kind = "model", required = true, about = "a folder or a hub id" },
    revision = { kind = "text", default = "main", about = "a hub model's branch, tag or commit" },
    chat_template = {
      kind = "template", words = { "chatml" },
      about = "replaces the model's chat template: a name, a file or Jinja text",
    },
    untrained_tokens = {
      kind = "word", words = { "allow" },
      about = "trains on special tokens that the model seems never to have learned, and no adapter holds",
    },
    architecture = { kind = "path", about = "a Lua file that builds the model, for a family that qlc lacks" },
    weights = {
      kind = "word", words = { "random" },
      about = "seeded random weights, to rehearse or time a job from config.json alone",
    },
  },
}

constructors.nf4 = {
  about = "4-bit NormalFloat, as in bitsandbytes",
  fields = {
    double_quant = { kind = "boolean", default = true, about = "whether the scales are quantized too" },
  },
}

constructors.fp4 = { about = "4-bit floating point, as in bitsandbytes", fields = constructors.nf4.fields }
constructors.int8 = { about = "8-bit integers with a scale for each row", fields = {} }

constructors.lora = {
  about = "a low-rank adapter",
  fields = {
    name = { kind = "name", default = "adapter", about = "its folder's name in the output" },
    rank = { kind = "integer", default = 16, min = 1, max = 4096, about = "the inner dimension" },
    alpha = { kind = "number", default = 32, above = 0, about = "the update is scaled by alpha / rank" },
    dropout = { kind = "number", default = 0, min = 0, below = 1, about = "dropout on the adapter's input" },
    targets = {
      kind = "list", default = "all-linear", words = { "all-linear" }, min = 1, max = 4096,
      item = { kind = "selector" },
      about = "the linear modules to adapt",
    },
    rslora = { kind = "boolean", default = false, about = "whether the scaling is alpha / sqrt(rank)" },
    dora = { kind = "boolean", default = false, about = "whether each output's magnitude is trained too" },
    train_tokens = {
      kind = "list", min = 1, max = 1024, item = { kind = "token" },
      about = "the tokens whose rows of the embeddings and the head are trained",
    },
    modules_to_save = {
      kind = "list", min = 1, max = 4096, item = { kind = "selector" },
      about = "the modules that are trained whole: the embeddings, the head or norms",
    },
    from = {
      kind = "path", constructors = { "result" },
      about = "a PEFT folder or another recipe's result to start from, whose saved settings hold",
    },
    trainable = { kind = "boolean", default = true, about = "whether training changes it" },
    scale = { kind = "number", default = 1, about = "multiplies the adapter's own scaling" },
  },
}

constructors.result = {
  about = "the adapter that another recipe trains, whether or not it has run",
  positional = "file",
  fields = {
    file = { kind = "path", required = true, about = "that recipe" },
    adapter = { kind = "text", about = 'which of its adapters, or "stack"; needed only among several' },
  },
}

constructors.sft = {
  about = "cross-entropy on the next token",
  learning_rate = 2e-4,
  fields = {
    on = {
      kind = "word", default = "response", words = { "response", "last", "all" },
      about = "the tokens trained: every answer's, the last answer's, or all",
    },
    variant = {
      kind = "word", words = { "nll", "dft" },
      about = "nll unless given; dft weighs each token by its probability",
    },
  },
}

local PAIR_DROPOUT = { kind = "boolean", default = false, about = "whether dropout stays on" }

constructors.orpo = {
  about = "odds ratio preference optimization, on pairs",
  learning_rate = 5e-6,
  pairs = { trains_prompt = true },
  fields = {
    beta = { kind = "number", default = 0.1, min = 0, about = "the weight of the odds ratio's term" },
    dropout = PAIR_DROPOUT,
  },
}

constructors.dpo = {
  about = "direct preference optimization, on pairs",
  learning_rate = 5e-6,
  pairs = { trains_prompt = false },
  fields = {
    beta = { kind = "number", default = 0.1, above = 0, about = "higher stays closer to the reference" },
    variant = {
      kind = "word", default = "sigmoid", words = { "sigmoid", "hinge", "ipo" },
      about = "the function of a pair's margin",
    },
    smoothing = {
      kind = "number", default = 0, min = 0, below = 0.5,
      about = "the chance that a pair is labelled the wrong way round; for sigmoid",
    },
    dropout = PAIR_DROPOUT,
  },
}

constructors.simpo = {
  about = "simple preference optimization, on pairs and without a reference",
  learning_rate = 5e-6,
  pairs = { trains_prompt = false },
  fields = {
    beta = { kind = "number", default = 0.1, above = 0, about = "scales an answer's mean log-probability" },
    gamma = { kind = "number", default = 0.5, min = 0, about = "the margin by which the chosen should lead" },
    nll_weight = { kind = "number", default = 0, min = 0, about = "of cross-entropy on the chosen answer" },
    dropout = PAIR_DROPOUT,
  },
}

constructors.kto = {
  about = "Kahneman-Tversky optimization, on answers that are labelled as good or bad",
  learning_rate = 1e-6,
  pairs = { trains_prompt = false, unpaired = true },
  fields = {
    beta = constructors.dpo.fields.beta,
    desirable_weight = { kind = "number", default = 1, above = 0, about = "of a row whose label is true" },
    undesirable_weight = { kind = "number", default = 1, above = 0, about = "of a row whose label is false" },
    dropout = PAIR_DROPOUT,
  },
}

constructors.reward_model = {
  about = "a score for an answer, learned from pairs",
  learning_rate = 1e-4,
  pairs = { trains_prompt = false, overlong = "drop" },
  fields = {
    center = { kind = "number", default = 0, min = 0, about = "the weight of a pull towards scores of 0" },
    dropout = PAIR_DROPOUT,
  },
}

constructors.classify = {
  about = "a label or a number for a text",
  learning_rate = 3e-4,
  fields = {
    labels = {
      kind = "list", required = true, min = 1, max = MAX_LABELS, item = { kind = "label" },
      count = { kind = "integer", min = 1, max = MAX_LABELS },
      about = "how many classes there are, or their names; one label is regression",
    },
  },
}

local MAX_NEW_TOKENS = {
  kind = "integer", default = 256, min = 1, max = 1 << 20, about = "where a sampled answer is cut off",
}

constructors.distill = {
  about = "the divergence from a teacher's predictions, over the whole vocabulary",
  learning_rate = 2e-4,
  fields = {
    teacher = {
      kind = "choice", required = true, constructors = { "model" }, shorthand = "model",
      about = "a model of any family and size that has the student's tokens",
    },
    teacher_quant = {
      kind = "choice", default = { kind = "nf4" }, constructors = { "nf4", "fp4", "int8" },
      words = { "none" }, about = "as quant, for the teacher",
    },
    beta = {
      kind = "number", default = 0.5, min = 0, max = 1,
      about = "0 is KL(teacher, student), 1 the reverse, and the others are Jensen-Shannon's between them",
    },
    on_policy = {
      kind = "number", default = 0, min = 0, max = 1,
      about = "the chance that the student writes an example's last answer itself",
    },
    temperature = { kind = "number", default = 1, min = 0.01, max = 100, about = "of that sampling alone" },
    max_new_tokens = MAX_NEW_TOKENS,
    on = constructors.sft.fields.on,
    dropout = PAIR_DROPOUT,
  },
}

constructors.grpo = {
  about = "group relative policy optimization: the model answers prompts, and rewards judge the answers",
  learning_rate = 1e-6,
  prompts = true,
  fields = {
    rewards = {
      kind = "list", required = true, min = 1, max = 32, named_by = "name", noun = "reward",
      item = { kind = "choice", constructors = { "reward" } },
      about = "an answer's reward is their weighted sum",
    },
    group = { kind = "integer", default = 8, min = 2, max = 1024, about = "answers to each prompt" },
    max_new_tokens = MAX_NEW_TOKENS,
    temperature = {
      kind = "number", default = 1, min = 0.01, max = 100,
      about = "divides the logits, in sampling and in training",
    },
    beta = { kind = "number", default = 0, min = 0, about = "the weight of the divergence from the start" },
    variant = {
      kind = "word", default = "dapo", words = { "dapo", "grpo", "dr_grpo" },
      about = "the mean is over the step's tokens, over each answer's, or over as many as there could be",
    },
    scale = {
      kind = "word", default = "group", words = { "group", "batch", "none" },
      about = "whose deviation of rewards divides an advantage",
    },
    mask_truncated = { kind = "boolean", default = false, about = "whether cut-off answers go untrained" },
    chat_template_kwargs = { kind = "variables", about = "for the chat template, unless a row has its own" },
  },
}

constructors.reward = {
  about = "one of GRPO's rewards",
  positional = "name",
  fields = {
    name = { kind = "name", required = true, about = "in the metrics, and for --reward" },
    score = {
      kind = "score",
      about = "turns an answer and its row into a number or nil; without it, --reward names a program",
    },
    weight = { kind = "number", default = 1, min = -1000, max = 1000, about = "multiplies it" },
  },
}

constructors.dataset = {
  about = "rows from files or from the hub",
  positional = "files",
  fields = {
    files = {
      kind = "list", min = 1, max = 65536, single = true, item = { kind = "path" }, excludes = "hub",
      about = "files, globs and folders, read in order",
    },
    hub = { kind = "text", excludes = "files", about = "a data set on the hub, in place of files" },
    revision = { kind = "text", about = "its branch, tag or commit; main unless given" },
    subset = { kind = "text", about = "one of its configurations; the default one unless given" },
    split = { kind = "text", about = "the split of it, or of a saved DatasetDict; train unless given" },
    eval_split = { kind = "text", excludes = "holdout", about = "another split, for evaluation" },
    max_length = {
      kind = "integer", min = 2, max = MAX_TOKENS,
      about = "the most tokens in an example, or in a pair's prompt with either answer; "
        .. "unless given, the longest example's, up to the model's context",
    },
    max_prompt_length = {
      kind = "integer", min = 1, max = MAX_TOKENS,
      about = "what is kept of the prompt of a pair that is longer than max_length",
    },
    columns = {
      kind = "table", about = "the files' names for the standard columns",
      fields = {
        text = column "plain text",
        messages = column "a conversation",
        tools = column "a conversation's tools",
        system = column "the system message",
        prompt = column "the prompt",
        completion = column "the answer",
        chosen = column "a pair's better answer",
        rejected = column "a pair's worse answer",
        label = column "a row's label",
        margin = column "the lead that a reward model should give the better answer",
        input_ids = column "token ids",
        labels = column "the labels of token ids",
        attention_mask = column "the mask of token ids",
      },
    },
    ignore = {
      kind = "list", min = 1, max = 4096, single = true, item = { kind = "text" },
      about = "columns to leave unread",
    },
    encoding = { kind = "text", about = "of text files, by any of iconv's names; utf-8 unless given" },
    quotes = { kind = "boolean", about = "whether quotes enclose cells, for a table that reads both ways" },
    sheet = { kind = "text", about = "the sheet to read, of a workbook with several" },
    field = { kind = "text", about = "the member that holds the rows, of a JSON object with several" },
    format = { kind = "callback", about = "turns a row into a standard row, or into nil to skip it" },
    shuffle = { kind = "boolean", default = true, about = "false keeps the rows in file order" },
    limit = { kind = "integer", min = 1, max = MAX_COUNT, about = "the most rows used, after shuffling" },
    holdout = {
      kind = "number", default = 0, min = 0, max = MAX_COUNT, excludes = "eval",
      about = "the rows kept for evaluation: a fraction below 1, or a count",
    },
    eval = {
      kind = "list", min = 1, max = 65536, single = true, item = { kind = "path" }, excludes = "holdout",
      about = "files, globs and folders of evaluation rows",
    },
    seed = seed "seeds the shuffle that comes before limit and holdout",
    empty_answers = {
      kind = "word", words = { "drop", "keep" },
      about = "what becomes of a row whose answer is blank, which is otherwise refused",
    },
    name = { kind = "name", about = "adds the metric eval_NAME_loss; in a mix, its position unless given" },
    weight = {
      kind = "number", min = 0, max = 1000,
      about = "passes over it in an epoch, 1 unless given: 2 repeats it, and 0.25 takes that share",
    },
    overlong = {
      kind = "word", words = { "truncate", "split", "drop", "error" },
      about = "what becomes of an example longer than max_length; truncate if that is given, "
        .. "and split for a text file",
    },
  },
}

constructors.mix = {
  about = "several data sets as one",
  positional = "sources",
  fields = {
    sources = {
      kind = "list", required = true, min = 1, max = 64, named_by = "name", noun = "source",
      item = { kind = "choice", constructors = { "dataset" }, shorthand = "dataset" },
      about = "each is read, limited and held out on its own",
    },
    shuffle = {
      kind = "boolean", default = true,
      about = "false puts one source after another; also that of a source that gives none",
    },
    seed = seed "seeds the mixing, and a source that gives none",
    max_length = { kind = "integer", min = 2, max = MAX_TOKENS, about = "caps every source's" },
    overlong = {
      kind = "word", words = constructors.dataset.fields.overlong.words,
      about = "that of a source that gives none",
    },
  },
}

constructors.synthetic = {
  about = "random tokens, for timing",
  fields = {
    examples = { kind = "integer", required = true, min = 1, max = 1 << 24, about = "how many" },
    length = { kind = "integer", required = true, min = 2, max = MAX_TOKENS, about = "tokens in each" },
    prompt_length = {
      kind = "integer", default = 0, min = 0, max = MAX_TOKENS,
      about = "leading tokens that are not trained",
    },
    shared_length = {
      kind = "integer", default = 0, min = 0, max = MAX_TOKENS,
      about = "leading tokens that all examples have in common",
    },
    seed = seed "seeds the tokens",
  },
}

constructors.adamw = {
  about = "Adam with decoupled weight decay",
  fields = {
    lr = { kind = "number", min = 0, about = "the peak learning rate; each loss has its own default" },
    betas = {
      kind = "list", default = { 0.9, 0.999 }, min = 2, max = 2,
      item = { kind = "number", min = 0, below = 1 },
      about = "the decay of the first and second moments",
    },
    eps = { kind = "number", default = 1e-8, above = 0, about = "added to the update's divisor" },
    weight_decay = { kind = "number", default = 0, min = 0, about = "decay per unit of learning rate" },
    b_ratio = { kind = "number", default = 1, above = 0, about = "LoRA+: B's learning rate over A's" },
    bits = { kind = "bits", default = 32, about = "8 keeps the moments as bitsandbytes' AdamW8bit does" },
  },
}

local FLOOR = { kind = "number", default = 0, min = 0, max = 1, about = "a share of the peak rate" }

constructors.linear = schedule "after the warm-up, a straight line to 0"
constructors.cosine = schedule("after the warm-up, half a cosine to the floor", { floor = FLOOR })
constructors.wsd = schedule("a warm-up from the floor, the peak rate, and half a cosine back to the floor", {
  decay = { kind = "span", default = "10%", min = 0, about = "how long the closing cosine takes" },
  floor = FLOOR,
})
constructors.constant = schedule "after the warm-up, the peak rate"

constructors.gpus = {
  about = "NVIDIA GPUs of one kind",
  positional = "gpu",
  fields = {
    gpu = { kind = "text", required = true, about = 'the kind, such as "H100"; or "local"' },
    count = ranks "how many",
    per_node = { kind = "integer", min = 1, max = MAX_RANKS, about = "how many a node has; else up to 8" },
    memory = { kind = "size", about = "caps the GPU memory that one rank takes, CUDA's own share included" },
    catalogue = { kind = "path", about = "a JSON file of more kinds, or of corrections to ours" },
    host_memory = { kind = "size", about = "caps the host memory that one rank takes" },
  },
}

constructors.cpu = {
  about = "training without a GPU",
  fields = {
    count = ranks "how many ranks",
    memory = { kind = "size", about = "caps the memory that one rank takes" },
    catalogue = { kind = "path", about = "a JSON file with the speed of the ranks' links" },
  },
}

for _, constructor in pairs(constructors) do
  if constructor.learning_rate then -- a loss
    constructor.fields.router_loss = {
      kind = "number", min = 0, about = "the weight of a mixture's auxiliary loss; 0 unless given",
    }
  end
end

return { constructors = constructors }
