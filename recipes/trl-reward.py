"""Serves a TRL reward function: qlrun plan.bin --reward NAME='python3 trl-reward.py FILE.py FUNCTION'"""

import json, os, runpy, sys  # noqa: E401, I001

replies, _ = os.fdopen(os.dup(1), "w"), os.dup2(2, 1)  # whatever the function prints goes to stderr
sys.path.insert(0, os.path.dirname(sys.argv[1]))
function = runpy.run_path(sys.argv[1])[sys.argv[2]]
for asked in map(json.loads, sys.stdin.buffer):
    prompt, turn = asked["prompt"], {"role": "assistant", "content": asked["answer"]}
    columns = {name: [value] for name, value in asked["row"].items() if name not in ("prompt", "completion")}
    columns |= {"prompts": [prompt], "completions": [asked["answer"] if isinstance(prompt, str) else [turn]]}
    (reward,) = (None if each is None or each != each else float(each) for each in function(**columns))
    print(json.dumps({"id": asked["id"], "reward": reward}), file=replies, flush=True)
