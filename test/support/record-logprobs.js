// Rewrites fixtures/decoder-logprobs.json and adapter-logprobs.json from the transformers library's forward pass.
// Usage: node test/support/record-logprobs.js PYTHON, where PYTHON has torch, transformers and peft.

import { execFileSync } from "node:child_process";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { randomDecoder, saveAdapter, saveDecoder } from "./transformer.js";

const PROGRAM = `
import json, sys, torch, transformers
model, report = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], output_loading_info=True)
assert not any(report.values()), report
if len(sys.argv) > 3:
    import peft
    model = peft.PeftModel.from_pretrained(model, sys.argv[3])
scores = model(torch.tensor([json.loads(sys.argv[2])])).logits[0, -1].log_softmax(-1)
top = [round(score, 4) for score in scores.topk(20).values.tolist()]
print(json.dumps({"by": "transformers " + transformers.__version__, "logprobs": top}))
`;
const prompt = [5, 80, 33, 33, 7, 61, 2, 90, 14];
// Of a head's eight pairs, one keeps its frequency, two blend, and five are scaled.
const LLAMA3_ROPE = {
  rope_type: "llama3",
  factor: 8,
  low_freq_factor: 1,
  high_freq_factor: 4,
  original_max_position_embeddings: 32,
};

const records = [
  ["LlamaForCausalLM", false],
  ["LlamaForCausalLM", true],
  ["Qwen2ForCausalLM", true],
  ["Qwen3ForCausalLM", false],
  ["LlamaForCausalLM", true, { rope_scaling: LLAMA3_ROPE }],
  ["SmolLM3ForCausalLM", true],
  ["GraniteForCausalLM", true],
  ["GraniteMoeForCausalLM", true],
].map(([architecture, tied, settings]) => {
  const folder = saveDecoder(
    randomDecoder(architecture, { tied, settings }),
    mkdtempSync(join(tmpdir(), "decoder-")),
  );
  const output = execFileSync(process.argv[2], ["-c", PROGRAM, folder, JSON.stringify(prompt)]);
  rmSync(folder, { recursive: true });
  return { architecture, tied, settings, prompt, ...JSON.parse(output) };
});
writeFileSync(new URL("../fixtures/decoder-logprobs.json", import.meta.url), JSON.stringify(records));

const adapted = [
  ["LlamaForCausalLM", { r: 8, lora_alpha: 16 }],
  ["LlamaForCausalLM", { r: 16, lora_alpha: 4, use_rslora: true }],
  ["Qwen3ForCausalLM", { r: 4, lora_alpha: 8 }],
].map(([architecture, adapter]) => {
  const decoder = randomDecoder(architecture);
  const [base, folder] = [0, 1].map(() => mkdtempSync(join(tmpdir(), "decoder-")));
  const args = [saveDecoder(decoder, base), JSON.stringify(prompt), saveAdapter(decoder, adapter, folder)];
  const output = execFileSync(process.argv[2], ["-c", PROGRAM, ...args]);
  for (const made of [base, folder]) rmSync(made, { recursive: true });
  return { architecture, adapter, prompt, ...JSON.parse(output) };
});
writeFileSync(new URL("../fixtures/adapter-logprobs.json", import.meta.url), JSON.stringify(adapted));
