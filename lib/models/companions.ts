// The other files that a model is loaded with, and the settings that come with it.

import { existsSync, statSync } from "node:fs";
import { basename, resolve } from "node:path";
import type { ModelFiles, ModelOptions } from "../chat/model.js";
import { native } from "../engine/addon.js";
import type { Adapter } from "../engine/engine.js";
import { invalidField } from "../errors.js";
import { findFetched } from "./catalog.js";
import type { FetchOptions } from "./progress.js";
import { projectorBeside } from "./projector.js";
import { drafterSource, type LocalModel, profileOf, resolveModel } from "./resolve.js";

export interface NamedOptions extends ModelOptions {
  /** Adapters, each a GGUF file or a PEFT folder, and optionally `:SCALE`. */
  lora?: string[] | undefined;
}

async function resolveAdapter(given: string, base: string, options: FetchOptions): Promise<Adapter> {
  const [, location = given, scale = "1"] = existsSync(given) ? [] : (/^(.+):(-?[\d.]+)$/.exec(given) ?? []);
  const found = statSync(location, { throwIfNoEntry: false });
  if (!found) throw invalidField("lora", `${location}: no such file or folder`);
  if (Number.isNaN(Number(scale))) throw invalidField("lora", `${scale} is not a scale`);
  const path = resolve(location);
  return {
    name: basename(path).replace(/\.gguf$/i, ""),
    path: found.isDirectory()
      ? await (await import("./import/importer.js")).importAdapter(path, base, options)
      : path,
    scale: Number(scale),
  };
}

/** By default that is the profile's draft model, if it has been pulled. */
async function resolveDraft(
  name: string,
  draft: string | undefined,
  options: FetchOptions,
): Promise<string | undefined> {
  if (draft) return draft === "off" ? draft : (await resolveModel(draft, options)).path;
  const source = drafterSource(name);
  return source && (await findFetched(source))?.path;
}

/** A projector that nobody asked for must not keep its model from loading. */
async function ifUsable(
  projector: string | undefined,
  { kernels }: ModelOptions,
): Promise<string | undefined> {
  return projector && (await (await native(kernels)).addon.encodesImages(projector)) ? projector : undefined;
}

/** What `ChatModel.load` takes for this model under these options. */
export async function modelFiles(
  { name, path, stored = {} }: LocalModel,
  options: NamedOptions & FetchOptions,
): Promise<ModelFiles> {
  const adapters = [...(stored.adapters ?? [])];
  for (const given of options.lora ?? []) {
    const adapter = await resolveAdapter(given, path, options);
    if (
      [name, ...adapters.map((other) => other.name)].some(
        (taken) => taken.toLowerCase() === adapter.name.toLowerCase(),
      )
    )
      throw invalidField("lora", `two would both be called ${adapter.name}`);
    adapters.push(adapter);
  }
  return {
    context: options.context ?? stored.context,
    draft: await resolveDraft(name, options.draft, options),
    mmproj: options.mmproj ?? (await ifUsable(stored.mmproj ?? (await projectorBeside(path)), options)),
    adapters,
    defaults: stored.defaults ?? { sampling: profileOf(name)?.sampling },
  };
}
