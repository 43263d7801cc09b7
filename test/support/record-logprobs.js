// Rewrites fixtures/decoder-logprobs.json from the transformers library's forward pass.
// Usage: node test/support/record-logprobs.js PYTHON, where PYTHON has torch and transformers.

import { execFileSync } from "node:child_process";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { randomDecoder, saveDecoder } from "./transformer.js";

const PROGRAM = `
import json, sys, torch, transformers
model, report = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], output_loading_info=True)
assert not any(report.values()), report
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
