import { existsSync } from "node:fs";
import { readdir, readFile, rm, writeFile } from "node:fs/promises";
import { z } from "zod";
import { inHome, writeWhole } from "../home.js";

const Entry = z.object({
  version: z.literal(1),
  /** `owner/repo` or `owner/repo:QUANT`. */
  source: z.string(),
  path: z.string(),
  /** Every file that we downloaded or made for it. */
  created: z.array(z.string()),
});

/** The record of a fetched model, which lets it load without the hub. */
export type CatalogEntry = z.infer<typeof Entry>;

function entryPath(source: string): string {
  return inHome("catalog", `${encodeURIComponent(source.toLowerCase())}.json`);
}

async function readEntry(path: string): Promise<CatalogEntry | undefined> {
  try {
    return Entry.parse(JSON.parse(await readFile(path, "utf8")));
  } catch {
    return undefined;
  }
}

async function allEntries(): Promise<CatalogEntry[]> {
  const names = (await readdir(inHome("catalog")).catch(() => [])).filter((name) => name.endsWith(".json"));
  const entries = await Promise.all(names.map((name) => readEntry(inHome("catalog", name))));
  return entries.filter((entry) => entry !== undefined);
}

export async function findFetched(source: string): Promise<CatalogEntry | undefined> {
  const entry = await readEntry(entryPath(source));
  return entry && existsSync(entry.path) ? entry : undefined;
}

export async function listFetched(): Promise<CatalogEntry[]> {
  return (await allEntries()).filter((entry) => existsSync(entry.path));
}

/** `used` files count as created too where another entry created them, so the last user deletes them. */
export async function recordFetched(
  source: string,
  path: string,
  created: string[],
  used: string[],
): Promise<void> {
  const ours = new Set((await allEntries()).flatMap((entry) => entry.created));
  const earlier = (await readEntry(entryPath(source)))?.created ?? [];
  const owned = new Set([...earlier, ...created, ...used.filter((file) => ours.has(file))]);
  const entry: CatalogEntry = { version: 1, source, path, created: [...owned] };
  await writeWhole(entryPath(source), (temporary) => writeFile(temporary, JSON.stringify(entry, null, 2)));
}

/** Deletes the files that we made for `source` and no other model needs. False if it is unknown. */
export async function removeFetched(source: string): Promise<boolean> {
  const entry = await readEntry(entryPath(source));
  if (!entry) return false;
  const others = (await allEntries()).filter((other) => other.source !== entry.source);
  const needed = new Set(others.flatMap((other) => other.created));
  for (const file of entry.created) if (!needed.has(file)) await rm(file, { force: true });
  await rm(entryPath(source));
  return true;
}
