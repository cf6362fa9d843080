"""Makes tiny exports with transformers and peft, and records what those tools then do with them.

It runs in the reference environment: `make_exports.py BASE OUT`, where BASE is a tiny export.
"""

import json
import random
import shutil
import sys
from pathlib import Path

import peft
import tokenizers
import torch
import transformers
from tokenizers import normalizers, pre_tokenizers, processors

BASE, OUT = map(Path, sys.argv[1:])
END = "<|endoftext|>"
TEXTS = [
    f"Is the ferry late?{END}",
    f"the  THE <Bot> the<bot>in{END} a {END}the café ﬁn 1234 in\n\n",
    " the <turn>the <turn> in<pad>a<s>the word,swords word",
    "inin the",
]
NEW_TOKENS = 12
expected = {}


def model_of(seed=0, **options):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 272, "n_embd": 32, "initializer_range": 0.2}
    config = transformers.GPT2Config.from_pretrained(BASE, **sizes | {"n_inner": None} | options)
    model = transformers.GPT2LMHeadModel(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(0, 0.1)
    return model


def stock(**options):
    return transformers.GPT2Tokenizer.from_pretrained(BASE, **options)


def edit(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def greedy(model, ids):
    made = model.generate(input_ids=torch.tensor([ids]), max_new_tokens=NEW_TOKENS, do_sample=False)
    return made[0, len(ids) :].tolist()


def record(name, model=None, tokenizer=None, before=()):
    model = model or transformers.AutoModelForCausalLM.from_pretrained(OUT / name)
    tokenizer = tokenizer or transformers.AutoTokenizer.from_pretrained(OUT / name)
    ids = [[*before, *tokenizer(text)["input_ids"]] for text in TEXTS]
    with torch.no_grad():
        scores = model.eval()(input_ids=torch.tensor(ids[:1])).logits[0].log_softmax(-1)
    expected[name] = {"ids": ids, "scores": scores.tolist(), "greedy": greedy(model, ids[0])}


def export(name, model=None, tokenizer=None):
    (model or model_of()).save_pretrained(OUT / name)
    if tokenizer:
        tokenizer.save_pretrained(OUT / name)
    else:
        for file in ("vocab.json", "merges.txt"):
            shutil.copyfile(BASE / file, OUT / name / file)
    return OUT / name


export("dialogue", tokenizer=stock())
record("dialogue")
for name, options in {
    "gelu": {"activation_function": "gelu", "initializer_range": 0.08},
    "inverse-layer": {"scale_attn_by_inverse_layer_idx": True},
    "unscaled": {"scale_attn_weights": False},
    "upcast": {"reorder_and_upcast_attn": True, "tie_word_embeddings": False},
}.items():
    export(name, model_of(**options))
    record(name)

third = expected["dialogue"]["greedy"][2]
edit(export("end-list") / "generation_config.json", eos_token_id=[263, third])
record("end-list")

for name, file, content in (
    ("bos", "tokenizer_config.json", {"add_bos_token": True, "add_eos_token": True}),
    ("spaced", "tokenizer_config.json", {"add_prefix_space": True}),
    ("split", "tokenizer_config.json", {"split_special_tokens": True}),
    ("added-file", "added_tokens.json", {"<turn>": 264, "<Bot>": 265}),
    ("map-file", "special_tokens_map.json", {"pad_token": "<pad>", "bos_token": "<s>"}),
    ("map-list", "special_tokens_map.json", {"additional_special_tokens": ["<turn>", "in"]}),
):
    edit(export(name) / file, **content)
    record(name)

for seed in range(16):
    choose = random.Random(seed).choice
    flag = lambda: choose([False, True])  # noqa: B023, E731
    tokenizer = stock(add_prefix_space=flag(), add_bos_token=flag())
    if seed % 2:
        raw = tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        strip = normalizers.Sequence([normalizers.Replace("é", "e"), normalizers.Strip()])
        raw.normalizer = choose([normalizers.NFKC(), normalizers.Lowercase(), strip])
        own = pre_tokenizers.Split(tokenizers.Regex(r"\p{N}|\p{L}{1,2}"), "isolated")
        raw.pre_tokenizer = pre_tokenizers.Sequence(
            [
                choose([own, pre_tokenizers.Digits(True), pre_tokenizers.Punctuation()]),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=flag()),
            ]
        )
        if flag():
            raw.post_processor = processors.TemplateProcessing(
                single=f"{END} $A {END}", special_tokens=[(END, 263)]
            )
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=raw, eos_token=END)
    for text in ("<Bot>", "<turn>", "word"):
        flags = {key: flag() for key in ("lstrip", "rstrip", "single_word", "normalized")}
        tokenizer.add_tokens([transformers.AddedToken(text, **flags)], special_tokens=flag())
    if flag():
        tokenizer.add_special_tokens({"pad_token": "<pad>"})
    export(f"options-{seed}", tokenizer=tokenizer)
    record(f"options-{seed}")

model = model_of()
model.config.line_by_line = True
model.save_pretrained(OUT / "aitextgen" / "trained_model")
stock().backend_tokenizer.save(str(OUT / "aitextgen" / "aitextgen.tokenizer.json"))
record("aitextgen", model, stock(), before=[263])

for name, options in {
    "lora": {},
    "lora-beside": {"target_modules": ["c_attn", "c_proj", "c_fc"], "bias": "all"},
    "lora-patterns": {
        "use_rslora": True,
        "rank_pattern": {"h.0.attn.c_attn": 2},
        "alpha_pattern": {"h.1.attn.c_attn": 3},
    },
    "lora-dora": {"use_dora": True, "target_modules": ["c_attn", "c_fc"]},
    "lora-bias": {"lora_bias": True},
    "lora-embedding": {"target_modules": ["wte", "wpe", "c_attn"]},
    "lora-head": {"target_modules": ["lm_head"]},
    "lora-saved-head": {"modules_to_save": ["lm_head", "ln_f"]},
    "lora-saved-embedding": {"modules_to_save": ["wte"]},
    "lora-resized": {},
}.items():
    model = transformers.AutoModelForCausalLM.from_pretrained(OUT / "dialogue")
    if name == "lora-resized":
        model.resize_token_embeddings(280, mean_resizing=False)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=8, **options)
    model = peft.get_peft_model(model, config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    if name == "lora-beside":
        shutil.copytree(OUT / "dialogue", OUT / name)
    model.save_pretrained(OUT / name)
    record(name, model, stock())

for name, bias in (("nanogpt", True), ("nanogpt-no-bias", False)):
    model = model_of(activation_function="gelu", initializer_range=0.08)
    state = {}
    for key, value in model.state_dict().items():
        if key.endswith("bias") and not bias:
            value.zero_()
        else:
            state[f"_orig_mod.{key}"] = value.t().contiguous() if ".c_" in key else value
    optimiser = torch.optim.AdamW([weight := torch.nn.Parameter(torch.ones(2))])
    weight.sum().backward()
    optimiser.step()
    sizes = {"n_layer": 2, "n_head": 2, "n_embd": 32, "block_size": 128, "vocab_size": 272}
    stock().save_pretrained(OUT / name)
    saved = {"model": state, "model_args": sizes | {"bias": bias, "dropout": 0.1}}
    saved |= {"optimizer": optimiser.state_dict(), "best_val_loss": torch.tensor(3.0)}
    torch.save(saved, OUT / name / "ckpt.pt")
    record(name, model, stock())

(OUT / "expected.json").write_text(json.dumps({"texts": TEXTS, "exports": expected}))
