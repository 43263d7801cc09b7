import { existsSync, mkdtempSync, writeFileSync } from "node:fs";
import { join, resolve } from "node:path";
import { inject } from "vitest";
import { resolveModel } from "../../lib/models/resolve.js";

export const MODELS = inject("models");

export function scratchFolder() {
  return mkdtempSync(join(inject("scratch"), "case-"));
}

export function scratchFile(name, content) {
  const path = join(scratchFolder(), name);
  writeFileSync(path, content);
  return path;
}

export const template = (name) => resolve(`test/fixtures/templates/${name}.jinja`);

/** Fetches into the user's own cache, so that the next run finds it. */
export async function hubModel(name) {
  const own = process.env.LLAMALOOP_HOME;
  process.env.LLAMALOOP_HOME = inject("sharedHome");
  try {
    return (await resolveModel(name)).path;
  } finally {
    process.env.LLAMALOOP_HOME = own;
  }
}

/** Other people's test data, which is not in this repository. docs/development.md says where it goes. */
export function referenceData(name) {
  const folder = resolve(process.env.LLAMALOOP_REFERENCE_DATA ?? "../shared", name);
  if (existsSync(folder)) return folder;
  console.warn(`Skipping the tests that need ${folder}`);
  return undefined;
}
