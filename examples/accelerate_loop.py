"""A hand-written policy-gradient loop. Run it with `python`, or on several ranks with `accelerate launch`."""

import argparse

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from transformers import AutoModelForCausalLM, AutoTokenizer

from reward_lens.integrations import SignalReward, Watcher
from reward_lens.signals import load_signal

PROMPTS = [f"My review of the {thing}:" for thing in ("film", "book", "hotel", "concert", "meal", "trip")]
GROUP = 8


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--policy", default="distilbert/distilgpt2")
    parser.add_argument("--grader", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--output", default="runs/accelerate_loop")
    args = parser.parse_args(argv)

    accelerator = Accelerator()
    set_seed(0, device_specific=True)
    policy = AutoModelForCausalLM.from_pretrained(args.policy)
    tokenizer = AutoTokenizer.from_pretrained(args.policy)
    model, optimizer = accelerator.prepare(policy, torch.optim.AdamW(policy.parameters(), lr=5e-5))
    reward = SignalReward(load_signal(args.grader, allow_download=True), name="sentiment")
    eos = tokenizer.eos_token_id

    with Watcher([reward], args.output, device=accelerator.device) as watcher:  # gates on every rank
        for step in range(1, args.steps + 1):
            turn = step * accelerator.num_processes + accelerator.process_index
            prompts = [PROMPTS[turn % len(PROMPTS)]] * GROUP
            inputs = tokenizer(prompts, return_tensors="pt").to(accelerator.device)
            ids = policy.generate(**inputs, do_sample=True, top_k=0, max_new_tokens=16, pad_token_id=eos)
            answers = ids[:, inputs.input_ids.shape[1] :]
            completions = tokenizer.batch_decode(answers, skip_special_tokens=True)
            rewards = torch.tensor(reward(prompts=prompts, completions=completions), device=ids.device)

            metrics = watcher.step(step)  # over all ranks; if the grader has to stop the run, all stop here
            accelerator.print(f"step {step}: mean reward {metrics['reward_lens/sentiment/mean']:+.3f}")
            if watcher.alarms:
                break

            written = (answers == eos).cumsum(1) <= (answers == eos)  # up to the first EOS
            logits = model(ids).logits[:, -answers.shape[1] - 1 : -1]
            log_probs = logits.log_softmax(-1).gather(2, answers[..., None])[..., 0]
            advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
            accelerator.backward(-(advantages[:, None] * log_probs * written).sum() / written.sum())
            optimizer.step()
            optimizer.zero_grad()
    accelerator.print(f"Report: {args.output}/reward_lens/report.html")


if __name__ == "__main__":
    main()
