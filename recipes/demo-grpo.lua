-- GRPO teaches a small model to name the last of three words, from nothing but a check of its answers.
-- The rows of last-words.jsonl are drawn at random from a model-written list of words.
return recipe {
  model = model "HuggingFaceTB/SmolLM2-135M-Instruct",
  loss  = grpo {
    max_new_tokens = 2,
    rewards = {
      reward { "exact", score = function(answer, row) return answer:match "%a+" == row.word and 1 or 0 end },
    },
  },
  data  = dataset { "last-words.jsonl", holdout = 32 },
  train = { global_batch = 4, steps = 30, eval_every = 10, optimizer = adamw { lr = 3e-4 } },
}
