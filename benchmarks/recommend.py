"""Scores `pug recommend`: python -m benchmarks.recommend

The 40 phrasings and their labels are model-labelled. They were written after the ranking, which
must never be tuned on them.
"""

from pulsegrad.guide.catalogue import entries
from pulsegrad.guide.recommend import recommend
from pulsegrad.plugins import Plugins
from pulsegrad.settings import Settings

PHRASINGS = {
    "after about two hours every metric turns into nan": "non_finite",
    "I see inf in my loss when using half precision": "non_finite",
    "the norm of my grads shot from 1 to 40000 in one iteration": "grad_explosion",
    "bottom layers of my 30 layer net receive almost no signal": "grad_vanishing",
    "some of my parameters have None for .grad": "dead_module",
    "my qlora run gives exactly the base model's answers": "dead_adapter",
    "amp keeps halving the scale and skipping the optimizer": "loss_scale_collapse",
    "in pure bfloat16 the rmsnorm gains are still all ones": "updates_lost",
    "small float16 grads get flushed to zero": "grad_underflow",
    "is 1e-3 too big for Adam's epsilon": "adam_epsilon",
    "every single step hits the clipping threshold": "clipping",
    "I added a new head after creating the optimizer and it stays the same": "not_optimized",
    "I think I am not clearing gradients between iterations": "stale_grads",
    "the schedule decays to nothing a quarter of the way in": "lr_zero",
    "training loss gets oddly low right after each evaluation pass": "eval_mode",
    "after loading my checkpoint the curve does not match the original": "optimizer_reset",
    "each gpu ends up with a different model": "replica_divergence",
    "how do I know if my lr is way off": "update_ratio",
    "parameter norms climb forever": "weight_drift",
    "most relus output nothing for any image": "dead_units",
    "my tanh activations are all plus or minus one": "saturation",
    "the encoder maps every image to the same vector": "activation_collapse",
    "residual stream values are getting enormous": "activation_growth",
    "qk dot products become very large in my transformer": "attention_logit_growth",
    "every few thousand steps the loss has a sharp bump and recovers": "loss_spike",
    "the loss went down at first and now climbs steadily": "loss_divergence",
    "cross entropy sits at 2.30 forever": "loss_plateau",
    "train accuracy is perfect while the dev loss gets worse": "overfitting",
    "iterations per second halved since yesterday": "throughput_drop",
    "the job just sits there until nccl times out": "stall",
    "would doubling my batch make training more efficient": "estimate_gns",
    "is it useful to accumulate over more micro-batches": "GradientAccumulationGNS",
    "my agent can no longer pick up new tasks": "PlasticityProbe",
    "can I end this run now or will it still get better": "TrainGuard",
    "IndexError: Target 12 is out of bounds": "BatchInspector",
    "I suspect annotators got many of the labels wrong": "AUMTracker",
    "I want to throw away half of the training set without losing accuracy": "EL2NTracker",
    "which samples does the model keep learning and then forgetting": "ExampleDynamicsTracker",
    "my two objectives seem to fight each other": "GradientConfusionMonitor",
    "are the penultimate features clustering by class": "NeuralCollapseMonitor",
}

if __name__ == "__main__":
    known, places = entries(Plugins(Settings(discover_plugins=False))), []
    for text, wanted in PHRASINGS.items():
        names = [item.name for item in recommend(text, known)]
        places.append(names.index(wanted) if wanted in names else len(known))
        if places[-1] >= 3:
            print(f"missed {wanted}: {text!r} gave {names[:3]}")
    print(
        f"First: {places.count(0)} of {len(places)}. In the first three: "
        f"{sum(place < 3 for place in places)}."
    )
