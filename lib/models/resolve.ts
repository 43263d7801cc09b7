import { existsSync, statSync } from "node:fs";
import { basename, join, resolve } from "node:path";
import type { ModelFiles } from "../chat/model.js";
import { LlamaloopError } from "../errors.js";
import { findFetched } from "./catalog.js";
import { DEFAULT_PROFILE, FALLBACK_PROFILE, PROFILES, type Profile } from "./profiles.js";
import type { FetchOptions } from "./progress.js";

export interface LocalModel {
  /** What clients call it. */
  name: string;
  /** A GGUF file. */
  path: string;
  /** What an Ollama store keeps with it. */
  stored?: ModelFiles;
}

const REPOSITORY = /^\w[\w.-]*\/\w[\w.-]*$/;

function splitQuantization(model: string): [string, string | undefined] {
  const match = /^(.{2,}):(\w[\w-]*)$/.exec(model);
  return match?.[1] ? [match[1], match[2]?.toUpperCase()] : [model, undefined];
}

/** The hub source that a profile or repository name means, as `owner/repo[:QUANT]`. */
export function hubSource(model: string): string | undefined {
  const bare = model.replace(/^(https?:\/\/)?(huggingface\.co|hf\.co)\//, "").replace(/:latest$/, "");
  const [name, named] = splitQuantization(bare);
  const [repo, usual] = splitQuantization(PROFILES.get(name.toLowerCase())?.source ?? name);
  const quantization = named ?? usual;
  if (!REPOSITORY.test(repo) || repo.toLowerCase().endsWith(".gguf")) return undefined;
  return quantization ? `${repo}:${quantization}` : repo;
}

/** The shortest name that means `source`. */
export function nameOfSource(source: string): string {
  return (
    [...PROFILES].find(([, profile]) => profile.source.toLowerCase() === source.toLowerCase())?.[0] ?? source
  );
}

/** The profile of the same repository, whatever the quantization of `model`. */
export function profileOf(model: string): Profile | undefined {
  const repository = (source = ""): string => splitQuantization(source)[0].toLowerCase();
  const wanted = repository(hubSource(model));
  return [...PROFILES.values()].find(({ source }) => repository(source) === wanted);
}

export function drafterSource(model: string): string | undefined {
  const drafter = profileOf(model)?.drafter;
  return drafter && hubSource(drafter);
}

/** Downloads the hub's current version of `source`, with its draft model, and converts them if need be. */
export async function pull(source: string, options: FetchOptions = {}, mayBeStale = false): Promise<string> {
  const { fetchFromHub } = await import("./fetch.js");
  const path = await fetchFromHub(source, splitQuantization(source), options, mayBeStale);
  const drafter = drafterSource(source);
  // Without it the model gives the same replies.
  if (drafter) await pull(drafter, options, mayBeStale).catch(() => options.signal?.throwIfAborted());
  return path;
}

/** Turns a profile, repository, file or folder into a GGUF file. What is cached needs no network. */
export async function resolveModel(model: string, options: FetchOptions = {}): Promise<LocalModel> {
  const [location, quantization] = existsSync(model) ? [model] : splitQuantization(model);
  const found = statSync(location, { throwIfNoEntry: false });
  if (found && !found.isDirectory() && !quantization) {
    return { name: basename(location).replace(/(-00001-of-\d+)?\.gguf$/i, ""), path: resolve(location) };
  }
  const source = hubSource(model);
  if (found?.isDirectory() && (!source || existsSync(join(location, "config.json")))) {
    const { importFolder } = await import("./import/importer.js");
    const name = basename(resolve(location));
    return { name, path: await importFolder(resolve(location), name, quantization, options) };
  }
  const fetched = source && (await findFetched(source));
  if (fetched) return { name: model, path: fetched.path };
  const stored = await (await import("./ollama-store.js")).findOllamaModel(model);
  if (stored) return stored;
  if (source) return { name: model, path: await pull(source, options, true) };
  const profiles = [...PROFILES.keys()].join(", ");
  throw new LlamaloopError(
    "model_not_found",
    /[/\\]|\.gguf$/i.test(model)
      ? `cannot load ${model}: no such file or folder`
      : `cannot load ${model}: it is not a file, a folder, an owner/repo, a model of Ollama's or a profile (${profiles})`,
  );
}

/** The default model, or the fallback if the hub refuses it, or is down while the fallback is cached. */
export async function resolveDefaultModel(
  notify: (line: string) => void,
  options: FetchOptions = {},
): Promise<LocalModel> {
  try {
    return await resolveModel(DEFAULT_PROFILE, options);
  } catch (error) {
    const code = error instanceof LlamaloopError ? error.code : undefined;
    if (code !== "hub_refused" && code !== "download_failed") throw error;
    const isRefused = code === "hub_refused";
    const { listCached } = await import("./hub-cache.js");
    const source = hubSource(FALLBACK_PROFILE) ?? "";
    if (!isRefused && !(await findFetched(source)) && !(await listCached(splitQuantization(source)[0])))
      throw error;
    notify(
      `The hub ${isRefused ? "refused" : "cannot be reached for"} ${DEFAULT_PROFILE}; using ${FALLBACK_PROFILE} instead.`,
    );
    return resolveModel(FALLBACK_PROFILE, options);
  }
}
