"""Serves a TRL reward function: qlrun plan.bin --reward NAME='python3 trl-reward.py FILE.py FUNCTION'"""

import asyncio, inspect, json, os, runpy, sys  # noqa: E401, I001

replies, _ = os.fdopen(os.dup(1), "w"), os.dup2(2, 1)  # whatever the function prints goes to stderr
questions, _ = os.fdopen(os.dup(0), "rb"), os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # and it reads none
sys.path.insert(0, os.path.dirname(sys.argv[1]))
function, loop = runpy.run_path(sys.argv[1])[sys.argv[2]], asyncio.new_event_loop()
for asked in map(json.loads, questions):
    prompt, turn = asked["prompt"], {"role": "assistant", "content": asked["answer"]}
    columns = {name: [value] for name, value in asked["row"].items() if name not in ("prompt", "completion")}
    columns |= {"prompts": [prompt], "completions": [asked["answer"] if isinstance(prompt, str) else [turn]]}
    given = function(**columns | {"completion_ids": [asked["answer_ids"]]})
    (reward,) = loop.run_until_complete(given) if inspect.isawaitable(given) else given
    reward = None if reward is None or reward != reward else float(reward)
    print(json.dumps({"id": asked["id"], "reward": reward}), file=replies, flush=True)
