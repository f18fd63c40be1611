"""Inputs, labels, the loss and leaks, in Hugging Face's models, its trainers and Lightning."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.reports.case import fault, healthy
from benchmarks.reports.kit import digits, text
from benchmarks.reports.kit.device import CHOSEN, compiled, placed
from benchmarks.reports.kit.loops import fit
from benchmarks.reports.kit.text import END, IGNORED, MASK, PAD, START, VOCAB

STEPS = 14
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
TOKENS = {"vocab_size": VOCAB, "pad_token_id": PAD, "eos_token_id": END, "bos_token_id": START}


def llama(**settings):
    from transformers import LlamaConfig, LlamaForCausalLM

    return LlamaForCausalLM(LlamaConfig(**SIZES | TOKENS | settings))


def gpt2(**settings):
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(n_embd=32, n_layer=2, n_head=2, **TOKENS | settings))


def bert(task, **settings):
    import transformers

    config = transformers.BertConfig(**SIZES, vocab_size=VOCAB, pad_token_id=PAD, **settings)
    return getattr(transformers, f"BertFor{task}")(config)


def t5():
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2}
    return T5ForConditionalGeneration(T5Config(**sizes, **TOKENS, decoder_start_token_id=PAD))


def with_lora(model, **settings):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], **settings)
    return get_peft_model(model, config)


def tokenizer(pad="<pad>"):
    """One token for each character, numbered as in the kit's corpus."""
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    names = ["<pad>", "<end>", "<mask>", "<start>", *map(chr, range(32, 127)), "<unknown>"]
    inner = Tokenizer(models.WordLevel({name: i for i, name in enumerate(names)}, "<unknown>"))
    inner.pre_tokenizer, inner.decoder = (
        pre_tokenizers.Split(Regex("."), "isolated"),
        decoders.Fuse(),
    )
    special = {"pad_token": pad, "eos_token": "<end>", "mask_token": "<mask>"}
    return PreTrainedTokenizerFast(tokenizer_object=inner, **special)


def arguments(**settings):
    quiet = {"report_to": [], "save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
    plan = {"max_steps": STEPS, "learning_rate": 1e-3, "per_device_train_batch_size": 8}
    backend = {"torch_compile_backend": "aot_eager"} if CHOSEN["compiled"] else {}
    return {"output_dir": "out", "use_cpu": True} | quiet | plan | backend | settings


def run_trainer(model, rows, collator=None, cls=None, held_out=None, **settings):
    from transformers import PrinterCallback, Trainer, TrainingArguments

    args = TrainingArguments(**arguments(remove_unused_columns=False, **settings))
    trainer = (cls or Trainer)(model, args, collator, train_dataset=rows, eval_dataset=held_out)
    trainer.remove_callback(PrinterCallback)
    trainer.train()


def rows_of(**columns):
    cells = zip(*(column.cpu() for column in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in cells]


def loop(model, next_batch):
    model = compiled(placed(model))
    fit(model, lambda: model(**next_batch()).loss, STEPS, lr=1e-3)


@fault("data", "label_shift")
def trainer_shifts_again(faulty):
    """A data set written for another code base meets a model that shifts inside, under LoRA."""
    tokens = text.windows(128, 25)
    rows = rows_of(input_ids=tokens[:, :-1], labels=tokens[:, 1:] if faulty else tokens[:, :-1])
    run_trainer(with_lora(llama()), rows, gradient_checkpointing=True)


@fault("data", "label_shift")
def compute_loss_without_shift(faulty):
    """A trainer's own loss replaces the model's, and leaves out its shift."""
    from transformers import Trainer

    class OwnLoss(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            logits, labels = model(input_ids=inputs["input_ids"]).logits, inputs["labels"]
            if not faulty:
                logits, labels = logits[:, :-1], labels[:, 1:]
            return text.token_loss(logits, labels)

    ids = text.windows(128, 24)
    run_trainer(with_lora(llama()), rows_of(input_ids=ids, labels=ids), cls=OwnLoss)


@fault("data", "label_shift")
def sft_with_shifted_labels(faulty):
    """TRL's fused loss is given labels that are already shifted."""
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    tokens = text.windows(128, 25).cpu()
    labels = tokens[:, 1:] if faulty else tokens[:, :-1]
    data = Dataset.from_dict({"input_ids": tokens[:, :-1].tolist(), "labels": labels.tolist()})
    config = SFTConfig(**arguments(bf16=False))
    SFTTrainer(llama(), config, train_dataset=data, processing_class=tokenizer()).train()


@fault("data", "label_shift")
def decoder_inputs_are_the_labels(faulty):
    """An encoder-decoder is handed its labels as the decoder's input."""

    def next_batch():
        labels = text.windows(8, 12)
        own = {"decoder_input_ids": labels} if faulty else {}
        return {"input_ids": text.windows(8, 16), "labels": labels, **own}

    loop(t5(), next_batch)


@fault("data", "end_token_masked")
def collator_hides_the_end(faulty):
    """The pad token is the end token, and the stock collator hides both."""
    from transformers import DataCollatorForLanguageModeling

    collator = DataCollatorForLanguageModeling(tokenizer("<end>" if faulty else "<pad>"), mlm=False)
    run_trainer(gpt2(), [{"input_ids": ids.tolist()} for ids in text.some_phrases(128)], collator)


@fault("data", "padding_supervised")
def t5_labels_keep_padding(faulty):
    """The tokenizer's padding stays in a translation model's labels."""

    def next_batch():
        (ids, mask), (labels, real) = text.padded(8), text.padded(8, 40)
        labels = labels if faulty else labels.masked_fill(real == 0, IGNORED)
        return {"input_ids": ids, "attention_mask": mask, "labels": labels}

    loop(t5(), next_batch)


@fault("data", "padding_supervised")
def tagger_labels_padding(faulty):
    """A tagger's labels are padded with class 0."""

    def next_batch():
        ids, mask = text.padded(8)
        labels = (ids % 3).masked_fill(mask == 0, 0 if faulty else IGNORED)
        return {"input_ids": ids, "attention_mask": mask, "labels": labels}

    loop(bert("TokenClassification", num_labels=3), next_batch)


@fault("data", "padding_attended")
def bert_without_mask(faulty):
    """The attention mask is dropped from the data set."""
    ids, mask = text.padded(128, 40)
    masks = {} if faulty else {"attention_mask": mask}
    run_trainer(
        bert("SequenceClassification"), rows_of(input_ids=ids, labels=ids[:, 0] % 2, **masks)
    )


@fault("data", "frozen_tokens")
def lora_after_resizing(faulty):
    """Chat tokens are added, and the adapter leaves the embedding and the head frozen."""
    model = llama()
    model.resize_token_embeddings(VOCAB + 2)
    model = with_lora(model, modules_to_save=None if faulty else ["embed_tokens", "lm_head"])
    ids = text.windows(128, 24)
    ids[:, 8], ids[:, 23] = VOCAB, VOCAB + 1
    run_trainer(model, rows_of(input_ids=ids, labels=ids))


@fault("data", "uneven_token_weights")
def accelerate_mean_of_means(faulty):
    """Accelerate averages the micro-batches' means, whatever their numbers of targets."""
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = llama()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 1e-3))
    model = compiled(model)
    for _ in range(STEPS):
        for length in (2, 20):
            ids = text.windows(4, 24).cpu()
            labels = ids.masked_fill(torch.arange(24) < 24 - length, IGNORED)
            total = {} if faulty else {"num_items_in_batch": 4 * 22 // 2}
            with accelerator.accumulate(model):
                accelerator.backward(model(ids, labels=labels, **total).loss)
                optimizer.step()
                optimizer.zero_grad()


@fault("data", "constant_loss")
def dpo_trainer_shared_weights(faulty):
    """TRL is given a shallow copy as the reference, which shares the policy's weights."""
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    phrases = text.phrases()[:64]
    pairs = [{"prompt": "So: ", "chosen": p, "rejected": p[::-1]} for p in phrases]
    policy = llama()
    reference = copy.deepcopy(policy)
    if faulty:
        for own, shared in zip(reference.parameters(), policy.parameters(), strict=True):
            own.data = shared.data
    config = DPOConfig(**arguments(bf16=False, per_device_train_batch_size=4))
    data = Dataset.from_list(pairs)
    DPOTrainer(policy, reference, config, train_dataset=data, processing_class=tokenizer()).train()


@fault("data", "input_scale")
def vit_rescaled_twice(faulty):
    """ToTensor has divided by 255, and the image processor divides again."""
    from transformers import ViTConfig, ViTForImageClassification

    x, y = digits.training()
    images = x.view(-1, 1, 8, 8).expand(-1, 3, 8, 8)[:256] / (255 if faulty else 1)
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    model = ViTForImageClassification(ViTConfig(**SIZES, image_size=8, patch_size=4, num_labels=10))
    run_trainer(model, rows_of(pixel_values=(images - mean) / deviation, labels=y[:256]))


@fault("data", "batch_collapsed")
def collator_keeps_the_first(faulty):
    """A collator that was written for batches of one."""
    from transformers import default_data_collator

    def collate(examples):
        return default_data_collator(examples[:1] if faulty else examples)

    ids = text.windows(128, 24)
    run_trainer(llama(), rows_of(input_ids=ids, labels=ids), collate)


def run_lightning(net, loss_of, dataset):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def training_step(self, batch):
            return loss_of(self.net, *batch)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-3)

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = lightning.Trainer(
        accelerator="cpu", max_steps=STEPS, enable_model_summary=False, **quiet
    )
    trainer.fit(Task(), DataLoader(dataset, 16, shuffle=True))


@fault("data", "wrong_loss_input")
def lightning_softmax_into_nll(faulty):
    """A Lightning module ends in a softmax, and uses the negative log likelihood."""
    net = digits.mlp().append(nn.Softmax(1) if faulty else nn.LogSoftmax(1))
    run_lightning(compiled(net), lambda net, x, y: F.nll_loss(net(x), y), digits.dataset())


@fault("leaks", "future_leak")
def bert_as_a_decoder(faulty):
    """BERT's language model is not causal unless it is told to be a decoder."""
    from transformers import BertConfig, BertLMHeadModel

    model = BertLMHeadModel(BertConfig(**SIZES, vocab_size=VOCAB, is_decoder=not faulty))
    ids = text.windows(128, 24)
    run_trainer(model, rows_of(input_ids=ids, labels=ids))


@fault("leaks", "future_leak", deep=True)
def four_dimensional_mask(faulty):
    """A hand-made mask replaces the causal one, in a model that checkpoints its layers."""
    model = llama(use_cache=False)
    model.gradient_checkpointing_enable()

    def next_batch():
        ids, mask = text.windows(8, 24), placed(torch.ones(8, 1, 24, 24, dtype=torch.bool))
        return {"input_ids": ids, "labels": ids, "attention_mask": mask if faulty else mask.tril()}

    loop(model.train(), next_batch)


@fault("leaks", "packing_leak", deep=True)
def packing_with_a_mask_of_ones(faulty):
    """A plain attention mask overrides the borders that position_ids give."""

    def next_batch():
        batch = text.packed(text.some_phrases(8), length=56)
        ones = {"attention_mask": torch.ones_like(batch["input_ids"])} if faulty else {}
        return {**batch, **ones, "use_cache": False}

    loop(with_lora(llama()), next_batch)


@fault("leaks", "batch_leak")
def lightning_lstm_across_the_batch(faulty):
    """An LSTM keeps its default of sequence first."""

    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.head = nn.LSTM(8, 32, batch_first=not faulty), nn.Linear(32, 10)

        def forward(self, x):
            return self.head(self.lstm(x)[0][:, -1])

    x, y = digits.training()
    data = TensorDataset(x.view(-1, 8, 8), y)
    run_lightning(Reader(), lambda net, x, y: F.cross_entropy(net(x), y), data)


@healthy("data", deep=True)
def bert_masked_lm():
    """The stock collator hides some tokens, and leaves a tenth of its targets as they are."""
    from transformers import DataCollatorForLanguageModeling

    assert tokenizer().mask_token_id == MASK
    rows = [{"input_ids": ids.tolist()} for ids in text.some_phrases(128)]
    run_trainer(bert("MaskedLM"), rows, DataCollatorForLanguageModeling(tokenizer()))


@healthy("data", deep=True)
def t5_copies_its_source():
    """The labels equal the encoder's input."""

    def next_batch():
        ids, mask = text.padded(8)
        return {
            "input_ids": ids,
            "attention_mask": mask,
            "labels": ids.masked_fill(mask == 0, IGNORED),
        }

    loop(t5(), next_batch)


@healthy("data", deep=True)
def sft_on_completions():
    """TRL hides the prompts, pads with the end token, and weighs all of a step's tokens alike."""
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    phrases = text.phrases()
    data = Dataset.from_list(
        [{"prompt": phrases[i], "completion": phrases[i + 99]} for i in range(99)]
    )
    config = SFTConfig(
        **arguments(bf16=False, per_device_train_batch_size=2, gradient_accumulation_steps=2)
    )
    model = with_lora(llama())
    SFTTrainer(model, config, train_dataset=data, processing_class=tokenizer("<end>")).train()


@healthy("data", deep=True)
def chat_with_its_own_end():
    """Turns close with a special token that is learned. The config's end token is only padding."""

    def next_batch():
        ids, mask = text.padded(8, pad=START)
        return {
            "input_ids": ids,
            "attention_mask": mask,
            "labels": ids.masked_fill(mask == 0, IGNORED),
        }

    loop(llama(eos_token_id=START, pad_token_id=START), next_batch)


@healthy("data", deep=True)
def prompt_tuning():
    """Virtual tokens make the logits longer than the ids."""
    from peft import PromptTuningConfig, get_peft_model

    model = get_peft_model(gpt2(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    ids, mask = text.padded(128, side="left")
    labels = ids.masked_fill(mask == 0, IGNORED)
    run_trainer(model, rows_of(input_ids=ids, attention_mask=mask, labels=labels))


@healthy("leaks", deep=True)
def mixture_of_experts():
    """Other tokens change how each expert's batch is made up, in bfloat16."""
    from transformers import MixtralConfig, MixtralForCausalLM

    config = MixtralConfig(**SIZES, **TOKENS, num_key_value_heads=2, num_local_experts=4)
    ids = text.windows(128, 24)
    rows = rows_of(input_ids=ids, labels=ids)
    run_trainer(MixtralForCausalLM(config), rows, bf16=True, label_smoothing_factor=0.1)
