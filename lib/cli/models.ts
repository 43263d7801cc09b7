import { stat } from "node:fs/promises";
import { LlamaloopError } from "../errors.js";
import { listFetched, removeFetched } from "../models/catalog.js";
import { listCachedModels } from "../models/hub-cache.js";
import { listOllamaModels } from "../models/ollama-store.js";
import { describeProfile, PROFILES } from "../models/profiles.js";
import { hubSource, nameOfSource, pull } from "../models/resolve.js";
import { formatBytes, withProgress } from "./terminal.js";

export async function pullModel(model: string): Promise<void> {
  const source = hubSource(model);
  if (!source)
    throw new LlamaloopError(
      "model_not_found",
      `${model} is neither a profile nor owner/repo[:quant]; see llamaloop ls`,
    );
  console.log(await withProgress((onProgress) => pull(source, { onProgress })));
}

export async function listModels(): Promise<void> {
  const fetched = (await listFetched()).map(({ source, path }) => ({ name: nameOfSource(source), path }));
  const cached = (await listCachedModels()).filter(({ path }) => !fetched.some((own) => own.path === path));
  const rows = await Promise.all(
    [...fetched, ...cached, ...(await listOllamaModels())].map(async ({ name, path }) => [
      name,
      formatBytes((await stat(path)).size),
      path,
    ]),
  );
  for (const [name, profile] of PROFILES)
    if (!rows.some(([listed]) => listed === name)) rows.push([name, "not pulled", describeProfile(profile)]);
  const width = Math.max(...rows.map(([name = ""]) => name.length));
  for (const [name = "", size = "", note] of rows)
    console.log(`${name.padEnd(width)}  ${size.padStart(10)}  ${note}`);
}

export async function removeModels(models: string[]): Promise<void> {
  for (const model of models) {
    const source = hubSource(model);
    if (!source || !(await removeFetched(source))) {
      throw new LlamaloopError(
        "model_not_found",
        `${model} is not a model that llamaloop pulled; see llamaloop ls`,
      );
    }
    console.log(`Deleted ${model}`);
  }
}
