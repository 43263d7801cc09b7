// Usage: npm run bench -- [NAME...] [--model M] [--draft M|off] [--rounds N] [--llama-server "PROGRAM FLAGS"]
//   [--against stock,ollama,node-llama-cpp,llama-server] [--chart FILE]
// A name is one of overheads.js's measurements, or a workload, alone or as in `calls:large`.

import { cpus } from "node:os";
import { parseArgs } from "node:util";
import { modelFiles } from "../../dist/models/companions.js";
import { resolveModel } from "../../dist/models/resolve.js";
import { fail } from "../system.js";
import { OVERHEADS } from "./overheads.js";
import { comparePeers } from "./peers.js";
import { THREADS } from "./servers.js";
import { WORKLOADS } from "./workloads.js";

const { values, positionals } = parseArgs({
  allowPositionals: true,
  options: {
    model: { type: "string", default: "smollm2-1.7b:Q4_K_M" },
    draft: { type: "string" },
    rounds: { type: "string", default: "3" },
    "llama-server": { type: "string" },
    against: { type: "string" },
    chart: { type: "string" },
  },
});
const names = [...Object.keys(OVERHEADS), ...WORKLOADS.map(({ name }) => name)];
const unknown = positionals.find((name) => !names.includes(name.replace(/:(small|large)$/, "")));
if (unknown) fail(`${unknown} is not one of ${names.join(", ")}`);
if (positionals.length === 0) values.chart ??= "docs/benchmark.svg";
const isChosen = (name, size) =>
  positionals.length === 0 || positionals.includes(name) || positionals.includes(`${name}:${size}`);

const local = await resolveModel(values.model);
const { path } = local;
values.draft = (await modelFiles(local, values)).draft;
console.log(
  `${values.model} on ${THREADS} threads of ${cpus()[0].model.trim()}, Node ${process.versions.node}`,
);
for (const [name, measure] of Object.entries(OVERHEADS)) if (isChosen(name)) await measure(path, values);
await comparePeers(path, isChosen, values);
process.exit(0);
