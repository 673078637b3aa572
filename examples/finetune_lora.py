"""Fine-tune with LoRA, export and generate: torchrun --nproc-per-node 4 finetune_lora.py [MODEL [FOLDER]]"""

import sys
from pathlib import Path

import huggingface_hub
import peft
import torch
import transformers as hf

import hp.hf

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
out = sys.argv[2] if len(sys.argv) > 2 else "lighthouse-lora"
folder = name if Path(name).is_dir() else huggingface_hub.snapshot_download(name, allow_patterns=["*.json", "model*"])
tokenizer = hf.AutoTokenizer.from_pretrained(folder)
mesh = hp.Mesh((2, 2), ("dp", "tp"))

with torch.device("meta"):
    model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained(name), dtype=torch.float32)
hp.distribute_module(model, mesh, hp.fsdp(model, "dp", hp.tp_plan(model, "tp")))
hp.load(folder, model)  # each rank reads its own shards
model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"]))

lines = Path(__file__).with_name("lighthouse.txt").read_text().splitlines()
rows = [tokenizer(line) for line in lines if line]
args = hf.TrainingArguments(out, per_device_train_batch_size=4, learning_rate=2e-3, logging_steps=1, save_strategy="no")
collator = hf.DataCollatorForLanguageModeling(tokenizer, mlm=False)
hp.hf.Trainer(model, args, collator, rows, batch_spec=hp.P("dp")).train()
hp.save(model, out, format="safetensors")  # the adapter: from_pretrained(out) opens it

prompt = tokenizer("The lighthouse", return_tensors="pt")
tokens = hp.jit(model).eval().generate(**prompt, max_new_tokens=16, do_sample=False).tolist()
logits = hp.gather(model(**prompt).logits)
if mesh.is_main:
    print(tokenizer.decode(tokens[0]))
    plain = hf.AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)
    print(f"plain transformers' logits differ by at most {(plain(**prompt).logits - logits).abs().max():.1e}")
