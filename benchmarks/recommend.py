"""Scores `pug recommend`: python -m benchmarks.recommend

All questions and their labels are model-labelled. A model that had seen the entries' names but not
the ranking or its vocabulary wrote PHRASINGS. No word may be added to the vocabulary for their sake.
AWKWARD was written by the model that wrote the ranking, and by a reviewer. Its misses have since gone
into the vocabulary, so its score now only shows regressions; docs/cli.md has its first try.
"""

from collections import Counter

from pulsegrad.config.plugins import Plugins
from pulsegrad.config.settings import Settings
from pulsegrad.guide.catalogue import entries
from pulsegrad.guide.recommend import recommend

PHRASINGS = {
    "Loss prints nan after about 300 iterations, how do I find the source?": "non_finite",
    "grad norm shoots from 2 to 40000 when I backprop through my LSTM": "grad_explosion",
    "Gradients get tinier toward the input, first layers barely move in my deep net": "grad_vanishing",
    "why is .grad None for my whole encoder after calling backward?": "dead_module",
    "PEFT finetune gives same answers as the base model, lora_B still all zeros": "dead_adapter",
    "AMP scaler keeps halving, went from 65536 to below 1 and skips steps": "loss_scale_collapse",
    "Cast the model to bfloat16 and now small steps don't change the weights": "updates_lost",
    "Most of my grads are exactly 0 in half precision but fine in float32": "grad_underflow",
    "sqrt(v) is way below 1e-8, is the AdamW denominator constant damping my steps?": "adam_epsilon",
    "clip_grad_norm_ kicks in on every single iteration, is max_norm too tight?": "clipping",
    "Swapped in a new head after creating the optimizer and it never gets updated": "not_optimized",
    "I think I forgot zero_grad, each backward just adds onto the last one": "stale_grads",
    "scheduler.get_last_lr() returns 0.0 for the rest of the run after warmup": "lr_zero",
    "Dropout seems off and batchnorm stats frozen ever since my first validation pass": "eval_mode",
    "Restarted from a checkpoint and Adam's exp_avg buffers are empty again": "optimizer_reset",
    "DDP: each GPU ends up with a different copy of the parameters": "replica_divergence",
    "One step changes my weights by like 20% of their size, is that too much?": "update_ratio",
    "Parameter norms just keep creeping up the longer I train": "weight_drift",
    "over half my ReLU neurons never fire no matter what I feed in": "dead_units",
    "Hidden tanh outputs are all pinned at -1 or +1": "saturation",
    "My model spits out the exact same prediction whatever image I give it": "activation_collapse",
    "Residual stream values get bigger and bigger as training goes on": "activation_growth",
    "QK dot products reaching the thousands, softmax is basically one-hot": "attention_logit_growth",
    "Loss randomly jumps for a few steps and then comes back down": "loss_spike",
    "Was converging nicely, now the training loss climbs and never recovers": "loss_divergence",
    "Cross entropy stuck at 2.30 since the first epoch, accuracy is chance level": "loss_plateau",
    "99% on the train set but validation gets worse every epoch": "overfitting",
    "Started at 12 it/s and an hour later I'm only getting 4": "throughput_drop",
    "Script freezes mid epoch, no error, it just sits there forever": "stall",
    "Would going from 64 to 512 samples per batch help or just waste compute?": "estimate_gns",
    "Can I get the noise scale for free from the microbatches I already accumulate?": "GradientAccumulationGNS",
    "After many tasks in a row, has my agent lost the ability to pick up new ones?": "PlasticityProbe",
    "Should I pay for another 20 epochs or is this as good as it gets?": "TrainGuard",
    "Quick way to sanity check shapes, ranges and targets coming out of my DataLoader?": "BatchInspector",
    "Pretty sure the annotators got some images wrong, how do I find which ones?": "AUMTracker",
    "Which samples can I throw away to train on half the data without losing accuracy?": "EL2NTracker",
    "Want to see which examples flip from right to wrong between epochs": "ExampleDynamicsTracker",
    "Are my minibatches pulling the model in opposite directions?": "GradientConfusionMonitor",
    "How to measure whether penultimate embeddings form a simplex ETF of class centers": "NeuralCollapseMonitor",
    "Just want to log how big the grads are in each layer while training": "GradientHealthMonitor",
}

AWKWARD = {
    "can I find out what was in the batch at step 4012": "pug incident",
    "is one broken record behind all these blow-ups": "pug incident|loss_spike|grad_explosion",
    "rather than crash overnight I'd like it to ignore the NaN step": "skip",
    "ping me on Slack if anything looks off": "on_finding",
    "is there a linter for training loops": "pug check",
    "leaderboard of last week's experiments": "pug compare",
    "yesterday this converged and today it doesn't, same code I swear": "pug diff",
    "val perplexity is amazing, samples are word salad": "future_leak|label_shift|pug check",
    "the SFT model won't shut up": "end_token_masked",
    "I set labels = input_ids[1:] myself and pass them to LlamaForCausalLM": "label_shift",
    "accuracy falls when I pad to 512 instead of 128": "padding_attended|padding_supervised",
    "my new <think> tag is never output after LoRA": "frozen_tokens",
    "rewards/chosen and rewards/rejected are both 0.0 all run": "constant_loss",
    "do I need to scale uint8 images before the first conv": "input_scale",
    "it printed 290 missing keys but kept going": "weights_not_loaded",
    "self.apply(_init) comes after the backbone is loaded, is that bad": "weights_overwritten",
    "the LR graph shows a second ramp where the job was requeued": "scheduler_out_of_step",
    "I call scheduler.step() once an epoch but num_warmup_steps is 1000": "scheduler_out_of_step",
    "I zero the grads at the top of every micro-step": "gradients_discarded",
    "does it matter if clipping comes before loss.backward()": "clipping_unused",
    "all four ranks print exactly the same loss": "same_data_on_ranks",
    "with num_workers=4 I see each example four times": "repeated_batches",
    "torch.randn returns the same numbers each iteration": "reseeded",
    "same image, model.eval(), different logits each call": "dropout_in_eval",
    "samples from the EMA copy are pure static": "stale_copy",
    "loss climbs whenever the data moves on to the next class": "unshuffled",
    "reordering the examples within a batch changes their outputs": "batch_leak",
    "is it a problem that concatenated samples share one attention mask": "packing_leak",
    "the output projection no longer equals the embedding matrix": "lost_tie",
    "restarted from step 5000 and it has forgotten everything": "resume_jump",
    "I picked up from a checkpoint and loss jumped up": "resume_jump|optimizer_reset",
    "why did my job get slower halfway through": "throughput_drop",
    "which of my runs was the best": "pug compare",
    "same seed gives different results": "pug diff",
    "gpu memory keeps growing every epoch": "",
    "test set leaked into training set": "",
    "val accuracy is higher than train accuracy": "",
    "torch.cuda.OutOfMemoryError at step 3": "",
    "how do I push my model to the Hub": "",
    "can't ssh into the cluster": "",
    "what does einsum do": "",
    "how to plot a confusion matrix": "",
    "speed up vLLM inference": "",
    "which GPU should I buy": "",
    "recommend a dataset for sentiment analysis": "",
    "git says I have a merge conflict": "",
    "how do I freeze water": "",
}
"""Any of the names between bars is right. A question with none should have no match."""


def score(title: str, questions: dict[str, str]) -> None:
    """Print the misses, and the totals."""
    known = entries(Plugins(Settings(discover_plugins=False)))
    totals: Counter[str] = Counter()
    for text, wanted in questions.items():
        names = [item.name for item in recommend(text, known)]
        right = [name in wanted.split("|") for name in names]
        if wanted:
            totals.update(asked=1, first=any(right[:1]), near=any(right[:3]), unanswered=not names)
        else:
            totals.update(elsewhere=1, declined=not names)
        if not (any(right[:3]) if wanted else not names):
            print(f"missed {wanted or 'no match'}: {text!r} gave {names[:3]}")
    print(
        f"{title}. First: {totals['first']} of {totals['asked']}. In the first three: "
        f"{totals['near']}. Wrongly no match: {totals['unanswered']}. "
        f"Rightly no match: {totals['declined']} of {totals['elsewhere']}."
    )


if __name__ == "__main__":
    score("Phrasings", PHRASINGS)
    score("Awkward", AWKWARD)
